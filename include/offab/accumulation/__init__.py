"""Reduces a block to sufficient statistics that merge with `+`. This is the hot loop.

`accumulate.BlockAccumulator` is the entry point, and `plan.EstimationPlan` selects every mode. For
each candidate and response:

1. `weights` and `exposure` compute each row's importance weight and direct-method value.
2. `paired_sums` and `gains` sum the gate's estimator, against the baseline.
3. `estimator_columns` sums the terms of the reported estimators.

The notation is that of docs/method.md. On a row, a and b are the logging and the target policy's
propensities, w = b / a, v is w capped, r is the reward and q is its prediction.
"""

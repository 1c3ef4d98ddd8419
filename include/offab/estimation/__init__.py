"""Turns merged statistics into estimates and evidence. No rows, files, clock or global seed.

The order of use: `inputs` -> `diagnostics.assessment` -> `batch` (which builds each `paired`
estimator) -> `metric` -> `evidence_builder`. docs/method.md gives the formulas.
"""

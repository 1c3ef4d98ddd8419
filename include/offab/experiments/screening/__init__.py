"""Screening tests: many contenders on a few users, analyzed together (docs/screening.md).

`design` and `forecast` plan a test. Each day, `blocks` holds its rows, `allocation` measures the
arms' shares, `baseline_model` and `estimator` estimate the uplifts, and `progress` decides.
"""

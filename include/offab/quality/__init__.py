"""Data quality checks of the log.

`shard.check_rows` examines each shard, and `verdict.evaluate_findings` the sum of the findings.
Only the former, and `custom_suite`, import Great Expectations.
"""

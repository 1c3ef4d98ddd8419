"""Simulated screening tests; see docs/screening.md."""

"""Renders a run's result as HTML, terminal output and flat tables.

No module but `export` imports NumPy, pandas, PyArrow or SciPy, so that commands start quickly.
"""

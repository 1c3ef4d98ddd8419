"""From a table source to canonical impressions: one row for each item shown at one position.

This module imports nothing, so that `impressions` can be imported without any file access code.
"""

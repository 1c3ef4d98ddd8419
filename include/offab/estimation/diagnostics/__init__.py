"""Checks of whether a log supports an estimate. A failed check returns a `Reason`."""

"""Speeds up the import of large libraries, which takes most of a small run's time."""

from importlib import import_module

from offab.runtime.garbage_collection import pause_gc


def import_modules(*modules: str) -> None:
    """Import `modules` with the garbage collector paused."""
    with pause_gc():
        for module in modules:
            import_module(module)

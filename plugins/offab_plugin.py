"""Registers offab's plugin where offab is on the Python path without being installed.

An installed offab registers it by entry point, and Airflow reports a second one as an error.
"""

from importlib.metadata import entry_points

if not entry_points(group="airflow.plugins", name="offab"):
    from offab_pages.plugin import OffabPlugin as OffabPlugin

"""Where a project and its store are, for readers that need none of its other settings."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from offab.config.base import validate_settings
from offab.config.project import StoreSettings
from offab.config.projects import find_project_directories, list_project_names
from offab.config.yaml_files import read_yaml, read_yaml_section
from offab.errors import InputError


class ProjectLocation(Protocol):
    """A `Project`, or a `ProjectDirectory`."""

    @property
    def root(self) -> Path: ...

    @property
    def store_url(self) -> str: ...


@dataclass(frozen=True)
class ProjectDirectory:
    """A project whose offab.yaml may be missing, or invalid outside its `store` section."""

    root: Path
    store: StoreSettings

    @classmethod
    def load(cls, directory: Path | str) -> ProjectDirectory:
        """Raise InputError only if the `store` section is invalid."""
        root = Path(directory).resolve()
        file = root / "offab.yaml"
        section = read_yaml_section(file, "store") or {}
        # A mistyped key beside `url` doesn't move the store.
        section = (
            {"url": section["url"]} if isinstance(section, dict) and "url" in section else section
        )
        return cls(root, validate_settings(StoreSettings, section, f"{file}, under store"))

    @classmethod
    def load_served(cls, name: str) -> ProjectDirectory:
        """Load one of the projects that this Airflow serves, by name."""
        return cls.load(find_project_directories()[list_project_names(name)[0]])

    @property
    def store_url(self) -> str:
        return self.store.resolve_url(self.root)


def has_only_studies(directory: Path) -> bool:
    """Return whether it has studies, and no offab.yaml or one that sets only the store."""
    file = directory / "offab.yaml"
    try:
        document = (read_yaml(file) if file.exists() else None) or {}
    except InputError:
        return False
    return (
        (directory / "studies").is_dir()
        and isinstance(document, dict)
        and set(document) <= {"store"}
    )

"""batches/NAME.yaml: one batch of candidates."""

from datetime import date
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, TypeAdapter, ValidationInfo, model_validator

from offab.config.base import Settings, validate_settings
from offab.config.evaluation import PRODUCTION
from offab.config.grid import Variant, count_grid_points, expand_globs, expand_grid
from offab.config.location import ProjectLocation
from offab.config.policies import MalformedPolicy, Policy
from offab.config.policies.references import resolve_ranker, resolve_retrieval
from offab.config.project import Project, ProjectSettings
from offab.config.yaml_files import read_yaml
from offab.errors import InputError, format_suggestion
from offab.limits import MAX_CANDIDATES

_POLICY_ADAPTER: TypeAdapter[Policy] = TypeAdapter(Policy)
_MAX_NAME_LENGTH = 200


class Batch(Settings):
    """Candidates that are evaluated and ranked together. An invalid one is a MalformedPolicy."""

    candidates: dict[str, Policy]  # with each grid expanded
    active: bool = True  # evaluated by the daily schedule
    trained_until: date | Literal["earlier"] | None = None  # the default for its candidates
    variants: dict[str, Variant] = Field(default_factory=dict)  # for candidates from a grid

    @model_validator(mode="after")
    def _apply_default_trained_until(self) -> Self:
        for name, policy in self.candidates.items():
            if policy.trained_until is None:
                default = {"trained_until": self.trained_until}
                self.candidates[name] = policy.model_copy(update=default)
        return self

    @model_validator(mode="before")
    @classmethod
    def _expand_grids(cls, raw_value: Any, info: ValidationInfo) -> Any:
        if not isinstance(raw_value, dict):
            return raw_value
        for key in raw_value:
            if key in ProjectSettings.model_fields:
                raise ValueError(f"unknown key '{key}'. A batch can't change it; see offab.yaml")
        if not isinstance(declarations := raw_value.get("candidates"), dict):
            return raw_value
        project: Project | None = info.context
        declarations = {
            name: _resolve_declaration(str(name), declaration, project)
            for name, declaration in declarations.items()
        }
        if not 1 <= (count := sum(map(count_grid_points, declarations.values()))) <= MAX_CANDIDATES:
            raise ValueError(
                f"candidates: a batch holds 1 to {MAX_CANDIDATES:,} candidates, not {count:,}"
                + (", counting each point of a grid" if count > len(declarations) else "")
            )
        candidates, variants = {}, {}
        for sweep, declaration in declarations.items():
            _check_name(str(sweep))
            for name, policy, variant in _expand_declaration(str(sweep), declaration, project):
                if name in candidates:
                    raise ValueError(f"candidates: two have the name '{name}'; rename one")
                candidates[name] = policy
                if variant:
                    variants[name] = variant
        errors = [
            policy.error for policy in candidates.values() if isinstance(policy, MalformedPolicy)
        ]
        if len(errors) == len(candidates):
            raise ValueError("; ".join(errors[:3]))
        return raw_value | {"candidates": candidates} | ({"variants": variants} if variants else {})


def _check_name(name: str) -> None:
    if name.split("/")[0] == PRODUCTION:
        raise ValueError(f"the name '{name}' is taken by production; rename the candidate")
    if not (name.strip() and name.isprintable() and len(name) <= _MAX_NAME_LENGTH):
        raise ValueError(
            f"{name[:40]!r} isn't a name of 1 to {_MAX_NAME_LENGTH} printable characters"
        )


def _resolve_declaration(name: str, declaration: Any, project: Project | None) -> Any:
    """Apply what a grid's keys depend on: the globs, production's ranker, and its pool alone."""
    if not isinstance(declaration, dict):
        return declaration
    production = project.settings.production if project else None
    try:
        declaration = resolve_ranker(declaration, production)
        if declaration.get("retrieval") == PRODUCTION:
            declaration = resolve_retrieval(declaration, production)
        return expand_globs(declaration, project.root if project else Path.cwd())
    except ValueError as error:
        return {"kind": "malformed", "error": f"candidates.{name}: {error}"}


def _expand_declaration(
    name: str, declaration: Any, project: Project | None
) -> list[tuple[str, Policy, Variant | None]]:
    """Return the name, policy and grid coordinates of each candidate that it declares."""
    if not (isinstance(declaration, dict) and "grid" in declaration):
        return [(name, _parse_policy(name, declaration, project), None)]
    try:
        points = list(expand_grid(name, declaration))
        for point, _, _ in points:
            _check_name(point)
    except ValueError as error:
        return [
            (name, MalformedPolicy(kind="malformed", error=f"candidates.{name}: {error}"), None)
        ]
    return [
        (point, _parse_policy(point, point_declaration, project), variant)
        for point, point_declaration, variant in points
    ]


def _parse_policy(name: str, declaration: Any, project: Project | None) -> Policy:
    try:
        if isinstance(declaration, dict):
            declaration = resolve_retrieval(
                declaration, project.settings.production if project else None
            )
        return validate_settings(_POLICY_ADAPTER, declaration, f"candidates.{name}")
    except InputError as error:
        return MalformedPolicy(kind="malformed", error=str(error))
    except ValueError as error:
        return MalformedPolicy(kind="malformed", error=f"candidates.{name}: {error}")


def find_batch_files(project: ProjectLocation) -> dict[str, Path]:
    """Return the YAML files of the project's `batches` directory, by batch name."""
    files = sorted((project.root / "batches").glob("*"))
    return {file.stem: file for file in files if file.suffix in (".yaml", ".yml")}


def load_batch(project: Project, name: str) -> Batch:
    # `name` is looked up and never joined to a path, which prevents path traversal.
    files = find_batch_files(project)
    if name not in files:
        directory = project.root / "batches"
        raise InputError(f"{directory} has no batch '{name}'. {format_suggestion(name, files)}")
    if (other_file := files[name].with_suffix(".yaml")) != files[name] and other_file.exists():
        raise InputError(f"{other_file} and {files[name]} are both the batch '{name}'. Rename one.")
    return parse_batch(project, read_yaml(files[name]), str(files[name]))


def parse_batch(project: Project, raw_batch: Any, source: str) -> Batch:
    """Validate a batch, and resolve its globs and its references to the project's production."""
    return validate_settings(Batch, raw_batch, source, context=project)


def list_active_batches(project: Project) -> list[str]:
    """Return the daily run's batch names. An invalid batch is included, so that its run fails."""

    def is_active(name: str) -> bool:
        try:
            return load_batch(project, name).active
        except InputError:
            return True

    return list(filter(is_active, find_batch_files(project)))

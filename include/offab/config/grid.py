"""A declaration's `grid`, expanded into one named declaration for each of its points."""

import glob
import math
import re
from collections.abc import Iterable, Iterator
from itertools import product
from pathlib import Path
from typing import Any, TypeGuard

from offab.config.base import Settings, reject_unknown_keys
from offab.config.policies import SETTINGS_BY_KIND, PythonPolicy, parse_scalars

# These prefixes tell a setting from a parameter of the same name.
_SETTING_PREFIX, _PARAMETER_PREFIX = "policy.", "parameters."
_RETRIEVAL_PREFIX = "retrieval."
_PATH_SETTINGS = ("path", "users", "items")
_SAMPLING_BY_OPTION = {"temperature": "softmax", "epsilon": "epsilon_greedy"}


class Variant(Settings):
    """A candidate's coordinates in its grid."""

    sweep: str  # the name of the declaration that holds the grid
    parameters: dict[str, float | str]


def count_grid_points(declaration: Any) -> int:
    """Return the number of candidates that a declaration expands to, or 1 for a malformed grid."""
    grid = declaration.get("grid") if isinstance(declaration, dict) else None
    return math.prod(len(values) for values in grid.values()) if _is_grid(grid) else 1


def expand_globs(declaration: dict[str, Any], root: Path) -> dict[str, Any]:
    """Return `declaration` with each glob among its grid's paths replaced by the sorted matches."""
    if not isinstance(grid := declaration.get("grid"), dict):
        return declaration
    matches_by_key = {}
    for key, pattern in grid.items():
        setting = str(key).removeprefix(_SETTING_PREFIX).removeprefix(_RETRIEVAL_PREFIX)
        if isinstance(pattern, str) and setting in _PATH_SETTINGS:
            if "://" in pattern:
                raise ValueError(f"grid can search only local directories; list the files of {key}")
            matches = glob.glob(pattern, root_dir=root, recursive=True)  # noqa: PTH207
            # Writers leave markers such as _SUCCESS beside their files.
            matches_by_key[key] = sorted(path for path in matches if Path(path).name[:1] != "_")
            if not matches_by_key[key]:
                raise ValueError(f"grid.{key}: no file in {root} matches {pattern}; correct it")
    return declaration | {"grid": grid | matches_by_key}


def expand_grid(
    name: str, declaration: dict[str, Any]
) -> Iterator[tuple[str, dict[str, Any], Variant]]:
    """Yield each point's name, declaration and coordinates. Raise ValueError if malformed."""
    grid, fixed = (
        declaration["grid"],
        {key: value for key, value in declaration.items() if key != "grid"},
    )
    if not _is_grid(grid):
        raise ValueError("grid needs a list of values for each name, as in {alpha: [0.5, 1]}")
    for key, values in grid.items():
        if len(set(map(_format_value, values))) < len(values):
            raise ValueError(f"grid lists a value of {key} twice; keep one")
    source_keys = [key for key in grid if key.startswith(_RETRIEVAL_PREFIX)]
    settings = _select_setting_names([key for key in grid if key not in source_keys], grid, fixed)
    parameters = fixed.get("parameters") or {}
    if not isinstance(parameters, dict):
        raise ValueError("parameters needs a value for each name, as in {alpha: 0.5}")
    for values in product(*grid.values()):
        point = dict(zip(grid, values, strict=True))
        point_declaration = fixed | {
            key.removeprefix(_SETTING_PREFIX): point[key] for key in settings
        }
        varied_parameters = {
            key.removeprefix(_PARAMETER_PREFIX): value
            for key, value in point.items()
            if key not in (*settings, *source_keys)
        }
        if source_keys:
            varied = {key.removeprefix(_RETRIEVAL_PREFIX): point[key] for key in source_keys}
            point_declaration["retrieval"] = _vary_source(
                point_declaration.get("retrieval"), varied
            )
        if varied_parameters:
            point_declaration["parameters"] = parameters | varied_parameters
        label = ",".join(f"{key}={_format_value(value)}" for key, value in point.items())
        coordinates = {key: _to_coordinate(value) for key, value in point.items()}
        yield f"{name}[{label}]", point_declaration, Variant(sweep=name, parameters=coordinates)


def list_varied_settings(policy: PythonPolicy, grid_keys: Iterable[str]) -> list[str]:
    """Return the keys without a prefix that `expand_grid` applied as settings of `policy`."""
    return [
        key
        for key in grid_keys
        if key in PythonPolicy.model_fields and getattr(policy, key) is not None
    ]


def _is_grid(grid: Any) -> TypeGuard[dict[str, Any]]:
    return (
        isinstance(grid, dict)
        and bool(grid)
        and all(isinstance(key, str) for key in grid)
        and all(isinstance(values, list | tuple | range) and values for values in grid.values())
    )


def _vary_source(retrieval: Any, settings: dict[str, Any]) -> list[Any]:
    """Return the sources, with `settings` applied to the only one, or to the one that lacks them.

    A path that no source of a union lacks becomes another source.
    """
    sources = list(retrieval) if isinstance(retrieval, list | tuple) else [retrieval or {}]
    indices = [
        index
        for index, source in enumerate(sources)
        if isinstance(source, dict) and (len(sources) == 1 or not settings.keys() & source.keys())
    ]
    if not indices and settings.keys() & set(_PATH_SETTINGS):
        return [*sources, settings]
    if len(indices) != 1:
        raise ValueError(
            f"the grid's retrieval.{min(settings)} fits {len(indices)} of the sources. Leave that "
            "setting out of exactly one source that is written as a mapping"
        )
    sources[indices[0]] = sources[indices[0]] | settings
    return sources


def _select_setting_names(
    keys: list[str], grid: dict[str, Any], fixed: dict[str, Any]
) -> list[str]:
    """Return the `keys` that are settings. The rest are expression or function parameters."""
    settings_class = SETTINGS_BY_KIND.get(str(fixed.get("kind")))
    if settings_class is None:
        raise ValueError(f"a policy needs a kind: {', '.join(SETTINGS_BY_KIND)}")
    expressions = " ".join(map(str, grid.get("score", [fixed.get("score", "")])))
    identifiers = [
        identifier for identifier in re.findall(r"\w+", expressions) if identifier != "score"
    ]
    fields = [*settings_class.model_fields, *["retrieval"] * (fixed["kind"] == "scores")]
    settings = [key for key in fields if key not in ("kind", "parameters", *identifiers)]
    explicit_settings = [
        _SETTING_PREFIX + key for key in fields if key not in ("kind", "parameters")
    ]
    if fixed["kind"] == "python":
        samplings = grid.get("sampling", [fixed.get("sampling")])
        # An option that no sampling of the policy has can only be the function's parameter.
        unused = [key for key, name in _SAMPLING_BY_OPTION.items() if name not in samplings]
        settings = [key for key in settings if key not in unused]
        prefixed_keys = [key for key in keys if key.startswith(_SETTING_PREFIX)]
        reject_unknown_keys(prefixed_keys, explicit_settings, "grid")
    else:
        names = [
            key.removeprefix(_PARAMETER_PREFIX) for key in keys if key not in explicit_settings
        ]
        reject_unknown_keys(names, [*identifiers, *settings], "grid")
    return [key for key in keys if key in (*settings, *explicit_settings)]


def _format_value(value: Any) -> str:
    return "+".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def _to_coordinate(value: Any) -> float | str:
    number = parse_scalars(_format_value(value))
    return number if type(number) in (int, float) else _format_value(value)

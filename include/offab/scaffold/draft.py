"""Writes the files of a new project, with comments that say what to fill in."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from offab.errors import InputError

BATCH_NAME = "first"

_PROJECT_TEMPLATE = """\
# Paths are relative to this directory. `offab check .` validates the project.
log:
  # Parquet, CSV, TSV or JSON Lines: a file, a directory, a glob, or a pattern with {{date}}.
{log}
  # window_days: 14         # left out: the whole log
  # timezone: Asia/Seoul    # where a day begins; default UTC
{columns}

# Each is a numeric column, averaged over the items shown. One is the goal.
metrics:
{metrics}
  # order: {{role: guardrail, margin: 0.02}}    # may fall by 2% at most

# The policy that served the log.
{production}

estimators: {{cap: 10}}
gate: {{top: 5, false_discovery_rate: 0.1}}
"""
_COLUMNS_EXAMPLE = """\
  # first_position: 0       # for a log that counts from 0
  # columns:                # where the log doesn't use the names
  #   item_id: track        #   timestamp, request_id, user_id, position and item_id
  #   request_id: null      # null says that the log has none"""
_SCORES_PRODUCTION = """\
# This one is a table of user_id, item_id and score. `sampling` must be the one that production
# uses: softmax, proportional, epsilon_greedy or top_k.
production: {kind: scores, path: models/production.parquet, sampling: softmax}
# If the log holds the probability of each item at its position, use that instead:
# production: {kind: logged, column: propensity}"""
_UNKNOWN_PRODUCTION = """\
# Only the impressions were kept. With production's scores, or with the probability of each item
# at its position, write one of the lines below instead.
production: {kind: unknown}
# production: {kind: scores, path: models/production.parquet, sampling: softmax}
# production: {kind: logged, column: propensity}"""
_BATCH_TEMPLATE = """\
# The last day of the candidates' training data, such as 2026-02-28, or `earlier` if all of it is
# older than the log. Until you say, a model that seems better gets a review, not a promotion.
trained_until: null

# Candidates are declared like production.
candidates:
{candidates}
  # retrained: {{kind: scores, path: models/retrained.parquet, sampling: softmax}}
  # reranker: {{kind: python, callable: "models.rerank:recommend", version: "1"}}
"""


@dataclass
class ProjectDraft:
    """The settings of a new project. The defaults describe a log with the canonical names."""

    log: dict[str, Any] = field(default_factory=lambda: {"path": "logs/{date}.parquet"})
    columns: dict[str, str | None] = field(default_factory=dict)
    chosen: dict[str, str] = field(default_factory=dict)
    metrics: list[str] = field(default_factory=lambda: ["click"])  # the goal first
    propensity_columns: list[str] = field(default_factory=list)  # production's first
    ranking_score: str | None = None  # the pool's column whose top items were shown
    other_scores: list[str] = field(default_factory=list)  # the pool's other score columns
    is_production_unknown: bool = False
    warnings: list[str] = field(default_factory=list)  # inferences for the user to check


def write_project(directory: Path, draft: ProjectDraft) -> list[Path]:
    """Write offab.yaml and a batch file, unless either exists, and return their paths."""
    files = {
        directory / "offab.yaml": _render_project(draft),
        directory / "batches" / f"{BATCH_NAME}.yaml": _render_batch(draft),
    }
    for path in files:
        if path.exists() or path.is_symlink():
            raise InputError(
                f"{path} exists already, and is left as it is. Name another directory."
            )
    try:
        (directory / "batches").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{directory} can't hold a project: {error.strerror}.") from None
    for path, text in files.items():
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    return list(files)


def _render_project(draft: ProjectDraft) -> str:
    roles = dict.fromkeys(draft.metrics, "watch") | {draft.metrics[0]: "goal"}
    sections: dict[str, dict] = {"columns": draft.columns, "chosen": draft.chosen}
    columns = [
        f"  {key}:\n{_render_mapping(values, 4)}" for key, values in sections.items() if values
    ]
    metrics = [f"  {_to_yaml(name)}: {{role: {role}}}" for name, role in roles.items()]
    warnings = "".join(f"# CHECK: {' '.join(warning.split())}\n" for warning in draft.warnings)
    return warnings + _PROJECT_TEMPLATE.format(
        log=_render_mapping(draft.log, 2),
        columns="\n".join(columns) or _COLUMNS_EXAMPLE,
        metrics="\n".join(metrics),
        production=_render_production(draft),
    )


def _render_production(draft: ProjectDraft) -> str:
    if draft.propensity_columns:
        return f"production: {_render_logged_policy(draft.propensity_columns[0])}"
    if draft.ranking_score:
        return f"production: {_render_top_k_policy(draft.ranking_score)}"
    return _UNKNOWN_PRODUCTION if draft.is_production_unknown else _SCORES_PRODUCTION


def _render_batch(draft: ProjectDraft) -> str:
    lines = [
        f"  {_to_yaml(column)}: {_render_logged_policy(column)}"
        for column in draft.propensity_columns[1:]
    ]
    lines += [
        f"  {_to_yaml(f'by_{column}')}: {_render_top_k_policy(column)}"
        for column in draft.other_scores
    ]
    baseline = "  random: {kind: uniform}    # a baseline that needs no model"
    return _BATCH_TEMPLATE.format(candidates="\n".join(lines) or baseline)


def _render_logged_policy(column: str) -> str:
    return f"{{kind: logged, column: {_to_yaml(column)}}}"


def _render_top_k_policy(column: str) -> str:
    formula = column if column.isidentifier() else json.dumps(column, ensure_ascii=False)
    return f"{{kind: scores, score: {_to_yaml(formula)}, sampling: top_k}}"


def _render_mapping(mapping: dict, indent: int) -> str:
    return "\n".join(
        f"{' ' * indent}{_to_yaml(key)}: {_to_yaml(value)}" for key, value in mapping.items()
    )


def _to_yaml(value: object) -> str:
    """Return a plain scalar where that is safe, and JSON otherwise."""
    is_plain = isinstance(value, str) and re.fullmatch(r"(?!null$)[\w./]+[\w./*-]*", value, re.I)
    return str(value) if is_plain else json.dumps(value, ensure_ascii=False)

"""The errors of joining a policy to the log, each with its remedy and an example row."""

import numpy as np

from offab.config.evaluation import PRODUCTION
from offab.config.policies import KeyedPolicy, RankerPolicy
from offab.config.policies.retrieval import LOGGED_POOL
from offab.errors import InputError
from offab.kernels import hashing
from offab.pipeline.evaluation_inputs import EvaluationInputs
from offab.policies.distributions import InvalidPoolError
from offab.policies.staged import StagedTable
from offab.propensity.contexts import Contexts
from offab.sources.tables import read_table


def make_missing_pool_error(
    name: str,
    policy: KeyedPolicy,
    staged: StagedTable,
    contexts: Contexts,
    is_missing: np.ndarray,
    is_required: np.ndarray,
) -> InputError:
    """Return the error for the contexts in the mask `is_missing`, which have no pool."""
    share = contexts.row_counts[is_missing].sum() / contexts.row_counts[is_required].sum()
    return InputError(
        f"{_describe_source(name, policy)} has nothing for the "
        f"{' and '.join(_list_key_columns(staged))} of about {max(share, 0.001):.1%} of the log's "
        f"rows. {_format_missing_pool_remedy(name, policy)}"
        f"\nExample: {_describe_first_context(contexts, staged, is_missing)}"
    )


def make_invalid_pool_error(
    error: InvalidPoolError,
    name: str,
    policy: KeyedPolicy,
    inputs: EvaluationInputs,
    contexts: Contexts,
    pool_indices: np.ndarray,
) -> InputError:
    """Return `error` with the policy's source, and with ids in place of codes."""
    details = [_describe_first_context(contexts, inputs.staged[name], pool_indices == error.pool)]
    subject = ""
    if error.item is not None:
        subject = "an item of column 'item_id' "
        details.append(f"item_id '{_find_item_id(inputs, policy, error.item)}'")
    example = ", ".join(filter(None, details))
    message = f"{_describe_source(name, policy)}: {subject}{error.problem}. {error.remedy}"
    return InputError(f"{message}\nExample: {example}" if example else message)


def _describe_source(name: str, policy: KeyedPolicy) -> str:
    if policy.uses_pool or policy.retrieval_sources == [LOGGED_POOL]:
        return LOGGED_POOL
    return ", ".join(policy.retrieval_files or policy.files) or getattr(policy, "callable", name)


def _list_key_columns(staged: StagedTable) -> list[str]:
    period = ["timestamp"] if staged.valid_from_times else ["day"] if staged.days else []
    return [*staged.keys, *period]


def _describe_first_context(contexts: Contexts, staged: StagedTable, mask: np.ndarray) -> str:
    if not mask.any():
        return ""
    return contexts.rows.describe_row(contexts.first_rows[mask.argmax()], _list_key_columns(staged))


def _format_missing_pool_remedy(name: str, policy: KeyedPolicy) -> str:
    if policy.fallback:
        return f"Add rows for the fallback '{policy.fallback}'."
    is_candidate = name.split("/")[0] != PRODUCTION
    if policy.uses_pool:
        alternative = ", or set `fallback: production`" if is_candidate else ""
        return f"Log the pool of every request{alternative}."
    alternative = "`production`, or " if is_candidate else ""
    return (
        f"Add them, or set `fallback` to {alternative}the key of default rows in the table. "
        "Ids are compared as text, so 007 isn't 7."
    )


def _find_item_id(inputs: EvaluationInputs, policy: KeyedPolicy, item_code: int) -> str:
    """Staging keeps only the codes, so this reads the id from the policy's table again."""
    if not isinstance(policy, RankerPolicy) and (path := getattr(policy, "path", None)):
        renamed_columns = getattr(policy, "columns", {})
        for table in read_table(path, inputs.root, {"item_id": "id"}, rename=renamed_columns):
            if len(matches := np.flatnonzero(hashing.encode_ids(table["item_id"]) == item_code)):
                return str(table["item_id"][matches[0]])
    return str(item_code)

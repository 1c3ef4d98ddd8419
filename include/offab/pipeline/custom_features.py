"""Reads the reward model's declared features: log columns, and the user and item tables."""

import numpy as np

from offab.errors import InputError
from offab.kernels import hashing
from offab.pipeline.evaluation_inputs import EvaluationInputs
from offab.policies.staged import ITEM_FEATURES, USER_FEATURES
from offab.propensity.block import Block
from offab.sources.parsing import to_numbers
from offab.storage.spill import concat_tables, read_spill


def read_custom_features(inputs: EvaluationInputs, block: Block) -> dict[str, np.ndarray]:
    """Return each feature by action: floats for a number, and integer codes for a category."""
    settings, action_contexts = inputs.settings.reward_model, block.actions.context_indices
    features = {}
    for name in settings.features:
        column = block.rows.table[name].take(block.contexts.first_rows)
        if name in inputs.log.numeric_features:
            values = to_numbers(column).to_numpy(zero_copy_only=False)
        else:
            values = hashing.encode_ids(column)
        features[f"log {name}"] = values[action_contexts]
    if settings.user_features:
        user_codes = block.contexts.get_codes("user_id")[action_contexts]
        features |= _lookup_features(inputs, block, USER_FEATURES, user_codes)
    if settings.item_features:
        features |= _lookup_features(inputs, block, ITEM_FEATURES, block.actions.items)
    return features


def _lookup_features(
    inputs: EvaluationInputs, block: Block, table_name: str, keys: np.ndarray
) -> dict[str, np.ndarray]:
    """A key that the table lacks gets NaN for a number, and the code 0 for a category."""
    staged, buckets = inputs.staged[table_name], block.rows.bucket_range
    key_indices, first_indices = hashing.factorize(keys)
    keys = keys[first_indices]
    table = concat_tables(read_spill(inputs.work_directory, staged.files, buckets, np.sort(keys)))
    table_keys = table["context"].to_numpy() if table else np.empty(0, np.int64)
    order = np.argsort(table_keys)
    if (np.diff(table_keys[order]) == 0).any():
        setting = table_name.split("#")[-1]
        raise InputError(f"reward_model.{setting} lists an id twice. Keep one row for each.")
    row_indices = np.append(order, -1)[hashing.search_sorted_exact(keys, table_keys[order])]
    features = {}
    for name, is_numeric in staged.features.items():
        values = table[name].to_numpy() if table else np.empty(0, np.int64)
        features[name] = np.append(values, np.nan if is_numeric else 0)[row_indices][key_indices]
    return features

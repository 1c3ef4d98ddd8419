"""Runs Great Expectations on a data frame."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import great_expectations as gx
import numpy as np
import pandas as pd
from great_expectations.data_context.types.base import (
    DataContextConfig,
    InMemoryStoreBackendDefaults,
    ProgressBarsConfig,
)
from great_expectations.execution_engine import PandasExecutionEngine
from great_expectations.validator.validator import Validator

from offab.quality.rules import Rule


def find_failing_rows(frame: pd.DataFrame, rules: Sequence[Rule]) -> dict[Rule, np.ndarray]:
    """Return the indices of the rows that violate each rule."""
    results = _validate_rules(frame, rules, "BOOLEAN_ONLY")
    # Listing rows costs more than validating them, so only failed rules are run again for it.
    failed_rules = [rule for rule in rules if not results[rule].success]
    indices = {
        rule: result.result["unexpected_index_list"]
        for rule, result in _validate_rules(frame, failed_rules, "COMPLETE").items()
    }
    return {rule: np.array(indices.get(rule, []), dtype=np.int64) for rule in rules}


def validate_frame(
    frame: pd.DataFrame, expectations: Sequence[Any], result_format: str
) -> list[Any]:
    """Return the ExpectationValidationResult of each of `expectations`, in order."""
    if not expectations:
        return []
    configurations = [expectation.configuration for expectation in expectations]
    for index, configuration in enumerate(configurations):
        configuration.meta = {"index": index}
    # A data source would hash the whole frame first, which takes longer than the checks.
    view = frame.copy(deep=False)
    engine = PandasExecutionEngine(batch_data_dict={"log": view}, caching=False)
    validator = Validator(engine, data_context=get_context())
    results = validator.graph_validate(configurations, {"result_format": result_format})
    # The engine is in a reference cycle, which would keep the rows until a full collection.
    for name in frame.columns:
        del view[name]
    return sorted(results, key=lambda result: result.expectation_config.meta["index"])


def get_exception_message(result: Any) -> str | None:
    """Return the message if the expectation raised, which otherwise looks like a failure."""
    for info in (result.exception_info, *result.exception_info.values()):
        if hasattr(info, "get") and info.get("raised_exception"):
            return info["exception_message"]
    return None


@cache
def get_context() -> Any:
    """Return an in-memory data context, with analytics and progress bars disabled."""
    config = DataContextConfig(
        analytics_enabled=False,
        progress_bars=ProgressBarsConfig(globally=False),
        store_backend_defaults=InMemoryStoreBackendDefaults(init_temp_docs_sites=False),
    )
    return gx.get_context(project_config=config, mode="ephemeral")


def _validate_rules(
    frame: pd.DataFrame, rules: Sequence[Rule], result_format: str
) -> Mapping[Rule, Any]:
    definitions = (rule.expectation for rule in rules)
    expectations = [getattr(gx.expectations, name)(**arguments) for name, arguments in definitions]
    results = dict(zip(rules, validate_frame(frame, expectations, result_format), strict=True))
    for rule, result in results.items():
        if message := get_exception_message(result):
            raise RuntimeError(f"The quality check '{rule.name}' couldn't run: {message}")
    return results

"""Loads the scikit-learn estimator that `reward_model.estimator` names."""

import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from offab.config.evaluation import RewardModelSettings
from offab.config.parameters import resolve_parameters
from offab.config.policies import parse_scalars
from offab.errors import InputError


def load_estimator_factory(
    settings: RewardModelSettings, root: Path, seed: int
) -> Callable[[], Any] | None:
    """Return a function that builds the configured estimator; None if the setting is absent.

    The estimator's module may be in the project's `root`. Each unset `random_state` gets `seed`.
    """
    if settings.estimator is None:
        return None
    add_import_path(root)
    try:
        constructor = pkgutil.resolve_name(settings.estimator)
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"reward_model.estimator: {settings.estimator} doesn't load: {error}"
        ) from None

    parameters = resolve_parameters(parse_scalars(settings.parameters))

    def make_estimator() -> Any:
        estimator = constructor(**parameters)
        seeds = {
            name: seed
            for name, value in estimator.get_params().items()
            if name.endswith("random_state") and value is None
        }
        return estimator.set_params(**seeds)

    return make_estimator


def add_import_path(directory: Path) -> None:
    if str(directory) not in sys.path:
        sys.path.append(str(directory))

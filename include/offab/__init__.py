"""Offline A/B testing for recommenders."""

from typing import TYPE_CHECKING, Any

from offab.errors import InputError
from offab.version import __version__ as __version__

if TYPE_CHECKING:
    from offab.api import Evaluation, evaluate
    from offab.pipeline.screening import Screening

__all__ = ["Evaluation", "InputError", "Screening", "evaluate"]


def __getattr__(name: str) -> Any:
    """The API loads the numeric stack, which `offab --help` and a DAG's parse must not."""
    if name == "Screening":
        from offab.pipeline.screening import Screening

        return Screening
    if name in __all__:
        from offab import api

        return getattr(api, name)
    raise AttributeError(f"module 'offab' has no attribute '{name}'")

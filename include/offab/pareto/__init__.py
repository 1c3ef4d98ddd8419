"""The preference-conditioned session recommender: one model that spans a Pareto front.

PyTorch is imported only on first access to one of the names in `__all__`.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from offab.errors import InputError

if TYPE_CHECKING:
    from offab.pareto.checkpoint import load
    from offab.pareto.evaluation import evaluate
    from offab.pareto.exporting import export
    from offab.pareto.recommender import Recommender
    from offab.pareto.training import train

__all__ = ["Recommender", "evaluate", "export", "load", "require_extra", "train"]

_MODULES = {
    "Recommender": "recommender",
    "evaluate": "evaluation",
    "export": "exporting",
    "load": "checkpoint",
    "train": "training",
}


def require_extra() -> None:
    """Raise InputError unless the `pareto` extra is installed."""
    if missing := [name for name in ("torch", "safetensors") if not find_spec(name)]:
        raise InputError(
            f"The session recommender needs {' and '.join(missing)}. Install offab's `pareto` "
            "extra: in its checkout, run pip install '.[pareto]'"
        )


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    require_extra()
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

"""Gives a kernel's arguments one type, since Numba compiles it again for each other type."""

import numpy as np
from numpy.typing import DTypeLike


def to_read_only(array: np.ndarray, dtype: DTypeLike | None = None) -> np.ndarray:
    """Return a flat, contiguous, read-only array, like Arrow's. It is a view if possible."""
    view = np.ascontiguousarray(array, dtype).ravel().view()
    view.flags.writeable = False
    return view

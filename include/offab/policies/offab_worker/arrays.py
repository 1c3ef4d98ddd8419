"""Arrays as built-in types, since a pickle from one version of NumPy may not load in another."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

PICKLE_PROTOCOL = 5
# The dtype, the data, and the dictionary if the data are indices into one.
PackedArray: TypeAlias = "tuple[str, Any, list[Any] | None]"


def pack_array(values: np.ndarray, dictionary: list[Any] | None = None) -> PackedArray:
    """If `dictionary` is given, `values` are indices into it."""
    if values.dtype.kind in "OUST":
        return "object", values.tolist(), None
    return values.dtype.str, values.tobytes(), dictionary


def unpack_array(array: PackedArray) -> np.ndarray:
    dtype, content, dictionary = array
    if dtype == "object":
        return np.array(content, object)
    values = np.frombuffer(content, dtype)
    if dictionary is not None:
        return np.array(dictionary, object)[values]
    return values.astype(object) if values.dtype == "datetime64[D]" else values

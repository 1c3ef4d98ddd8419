"""Each row's day, position, segment or stratum, as an index."""

import numpy as np
import pyarrow as pa

from offab.kernels import hashing
from offab.log.impressions import Impressions


def get_label_indices(rows: Impressions, column: str, labels: list[str]) -> np.ndarray:
    """Return the index in `labels` of each row's value in `column`."""
    if column == "position":
        return rows.position
    values = pa.array(labels)
    if pa.types.is_date(rows.table[column].type):
        values = values.cast(pa.date32())
    codes = hashing.encode_ids(values)
    order = np.argsort(codes)
    return order[hashing.search_sorted_exact(rows.get_codes(column), codes[order])]

"""Checks that a request id identifies one list, as the join with `log.pool` assumes."""

import pyarrow as pa

from offab.errors import InputError
from offab.kernels.hashing import encode_ids, factorize
from offab.log.impressions import encode_rows, get_request_columns


def require_unique_request_ids(rows: pa.Table) -> None:
    """Raise InputError if one user's request id has different items at the same position.

    Timestamps aren't compared, since a request's items may be logged as they come into view.

    Args:
        rows: Canonical rows, with all those of their requests.
    """
    columns = get_request_columns(rows.column_names)
    slot_indices, first_rows = factorize(encode_rows(rows, [*columns, "position"]))
    items = encode_ids(rows["item_id"])
    if (is_conflict := items != items[first_rows][slot_indices]).any():
        row = int(is_conflict.argmax())
        example = ", ".join(f"{name} '{rows[name][row]}'" for name in columns)
        raise InputError(
            "log.pool is joined by request_id, but the log repeats a request_id for different "
            "lists, which would all get one pool. Give each request its own id, and name that "
            f"column as log.columns.request_id.\nExample: {example}"
        )

"""The record of a candidate that has its own `retrieval`."""

from offab.results.base import Record


class RetrievalEffect(Record):
    """How much of a candidate's lists is new to production, and where its uplift comes from.

    The two uplifts add up to the offline estimate. They are None unless the goal is the mean of one
    response with a reward model.
    """

    candidate: str
    new_share: float  # of its lists' positions: those with an item outside production's pool
    new_item_uplift: float | None = None  # in those positions, over production's items there
    reordering_uplift: float | None = None  # in the others, from reordering or dropping items
    # If False, production's pool isn't declared, and an item is new unless production showed it.
    is_pool_known: bool

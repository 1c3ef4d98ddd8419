"""A model's front on held-out sessions."""

from collections.abc import Iterable, Sequence

import numpy as np

from offab.errors import InputError
from offab.pareto.recommender import Recommender
from offab.sessions.clicks import UNKNOWN, Sessions, find_item_indices, to_milliseconds
from offab.sessions.front import (
    Front,
    MetricEstimate,
    Point,
    Preference,
    compute_hypervolume,
    get_objective_vector,
    is_dominated,
    make_preference_grid,
)
from offab.sessions.metrics import (
    check_k,
    compute_offline_metrics,
    estimate_clustered_mean,
    find_ranks,
)

AXES = {"click": "recall", "order": "od", "uniform": "tail"}
_HEAD_SHARE = 0.2  # the most clicked share of the catalogue; the rest is the tail


def evaluate(
    model: Recommender,
    sessions: Sessions,
    *,
    k: int = 20,
    points: int = 21,
    preferences: Sequence[Preference] | None = None,
) -> Front:
    """Return the offline metrics at `preferences`, or on a grid of `points` vectors.

    Every next click is ranked against the model's whole catalogue. A click on an item that
    training never saw is a miss.
    """
    check_k(k)
    evaluator = _Evaluator(model, sessions, k)
    objectives = model.settings.objectives
    if not preferences:
        fixed_preference = model.settings.preference
        preferences = (
            [fixed_preference]
            if fixed_preference
            else make_preference_grid(len(objectives), points)
        )
    point_metrics = [evaluator.measure_preference(tuple(preference)) for preference in preferences]
    axes = tuple(AXES[objective] for objective in objectives)
    vectors = [get_objective_vector(metrics, axes) for metrics in point_metrics]
    origin = (0.0,) * len(axes)
    return Front(
        k=k,
        objectives=objectives,
        axes=axes,
        points=[
            Point(preference=preference, metrics=metrics, dominated=is_dominated(vector, vectors))
            for preference, metrics, vector in zip(preferences, point_metrics, vectors, strict=True)
        ],
        reference=origin,
        hypervolume=compute_hypervolume(vectors, origin),
        popularity=evaluator.measure_popularity(),
        sessions=np.count_nonzero(sessions.lengths > 1),
        clicks=len(sessions.next_clicks),
    )


class _Evaluator:
    def __init__(self, model: Recommender, sessions: Sessions, k: int) -> None:
        self._model, self._sessions, self._k = model, sessions, k
        self._clicked = find_item_indices(model.catalogue, sessions.catalogue)[
            sessions.items[sessions.next_clicks]
        ]
        self._check_held_out()
        self._by_popularity = np.argsort(-model.click_counts, kind="stable")
        self._in_tail = np.argsort(self._by_popularity) >= _HEAD_SHARE * len(model.catalogue)

    def measure_preference(self, preference: Preference) -> dict[str, MetricEstimate]:
        last_clicks = self._sessions.next_clicks - 1
        blocks = self._model.iter_top_k(self._sessions, last_clicks, preference, self._k)
        return self._measure((block.rows, block.items) for block in blocks)

    def measure_popularity(self) -> dict[str, MetricEstimate]:
        all_rows = np.arange(len(self._clicked))
        return self._measure([(all_rows, self._by_popularity[None, : self._k])])

    def _measure(
        self, blocks: Iterable[tuple[np.ndarray, np.ndarray]]
    ) -> dict[str, MetricEstimate]:
        ranks, tail = np.zeros(len(self._clicked), np.int32), np.zeros(len(self._clicked))
        for rows, lists in blocks:
            ranks[rows] = find_ranks(lists, self._clicked[rows])
            tail[rows] = self._in_tail[lists].mean(axis=1)
        clicks = self._sessions.next_clicks
        session_indices = self._sessions.session_indices[clicks]
        metrics = compute_offline_metrics(
            ranks, self._sessions.is_ordered[clicks], session_indices, self._k
        )
        return {**metrics, "tail": estimate_clustered_mean(tail, session_indices)}

    def _check_held_out(self) -> None:
        sessions, trained_until = self._sessions, self._model.trained_until
        if not len(self._clicked):
            raise InputError(
                f"The model saw events until {trained_until:%Y-%m-%d %H:%M:%S} UTC, and no session "
                "that starts after that has two clicks. Evaluate on later sessions."
            )
        if sessions.times.min() <= to_milliseconds(trained_until):
            raise InputError(
                f"The model saw events until {trained_until:%Y-%m-%d %H:%M:%S} UTC, and these "
                f"sessions span {sessions.period}, which overlaps its training data. Evaluate on "
                "model.select_held_out(sessions)."
            )
        if (self._clicked == UNKNOWN).all():
            raise InputError(
                "The model knows none of the clicked items: its ids look like "
                f"'{self._model.catalogue[0]}', and these like '{sessions.catalogue[0]}'. "
                "Use sessions with the same item ids."
            )

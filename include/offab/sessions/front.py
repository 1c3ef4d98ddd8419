"""The Pareto front of offline metrics: its records, hypervolume, and selection of points."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, combinations, pairwise
from math import comb, dist, inf

from offab.errors import InputError
from offab.results import Record

Preference = tuple[float, ...]
ObjectiveVector = tuple[float, ...]  # a point's value on each axis; higher is better

MAX_POINTS = 200


class MetricEstimate(Record):
    """A metric with its 95% confidence interval, clustered by session. None means undefined."""

    value: float | None
    low: float | None = None
    high: float | None = None


class Point(Record):
    """A model's metrics at one preference vector."""

    preference: Preference
    metrics: dict[str, MetricEstimate]
    dominated: bool


class Front(Record):
    """A model's metrics at several preference vectors, with a popularity baseline."""

    k: int
    objectives: tuple[str, ...]
    axes: tuple[str, ...]  # the metric that measures each objective
    points: list[Point]
    reference: ObjectiveVector
    hypervolume: float
    popularity: dict[str, MetricEstimate]  # the baseline that recommends the most clicked items
    sessions: int
    clicks: int

    @property
    def best_recall(self) -> float:
        return max(map(_get_recall, self.points))

    @property
    def beats_popularity(self) -> bool:
        """Whether any point has a higher recall than the popularity baseline."""
        return self.best_recall > (self.popularity["recall"].value or 0)


def get_objective_vector(
    metrics: Mapping[str, MetricEstimate], axes: Sequence[str]
) -> ObjectiveVector:
    # Order density is undefined without hits, and then counts as 0.
    return tuple(metrics[axis].value or 0.0 for axis in axes)


def is_dominated(vector: ObjectiveVector, vectors: Sequence[ObjectiveVector]) -> bool:
    """Return whether any of `vectors` is at least as high on every axis, and higher on one."""
    return any(
        other != vector
        and all(other_value >= value for other_value, value in zip(other, vector, strict=True))
        for other in vectors
    )


def compute_hypervolume(vectors: Sequence[ObjectiveVector], reference: ObjectiveVector) -> float:
    """Return the volume that `vectors` dominate above `reference`, by recursive slicing."""
    ranked = sorted((vector for vector in vectors if vector[0] > reference[0]), reverse=True)
    if len(reference) == 1:
        return ranked[0][0] - reference[0] if ranked else 0.0
    edges = [*(vector[0] for vector in ranked), reference[0]]
    return sum(
        (upper - lower)
        * compute_hypervolume([vector[1:] for vector in ranked[:count]], reference[1:])
        for count, (upper, lower) in enumerate(pairwise(edges), start=1)
    )


def make_preference_grid(objective_count: int, max_points: int) -> list[Preference]:
    """Return up to `max_points` vectors, from only the first objective to only the last.

    They are the normalized squares of a uniform simplex grid, so they are densest near the edges. A
    front changes fastest there, because the losses differ in scale.
    """
    if not objective_count <= max_points <= MAX_POINTS:
        raise InputError(
            f"points must be from {objective_count} to {MAX_POINTS}, not {max_points}."
        )
    if objective_count == 1:
        return [(1.0,)]
    bar_count = objective_count - 1
    slot_count = max(
        n for n in range(objective_count, max_points + 1) if comb(n, bar_count) <= max_points
    )
    grid = []
    for bars in combinations(range(slot_count), bar_count):
        squares = [(right - left - 1) ** 2 for left, right in pairwise((-1, *bars, slot_count))]
        grid.append(tuple(round(square / sum(squares), 6) for square in squares))
    return sorted(grid, reverse=True)


def spread(front: Front, count: int, *, min_recall_share: float = 0.5) -> list[Point]:
    """Return `count` non-dominated points, as evenly spaced as possible, by descending recall.

    The points will be served to users, so each needs `min_recall_share` of the highest recall.
    """
    if count < 2:
        raise InputError(f"Pick at least 2 points along the front, not {count}.")
    min_recall = min_recall_share * front.best_recall
    eligible = {
        get_objective_vector(point.metrics, front.axes): point
        for point in sorted(front.points, key=_get_recall, reverse=True)
        if not point.dominated and _get_recall(point) >= min_recall
    }
    if len(eligible) < count:
        raise InputError(
            f"{count} points were requested, but only {len(eligible)} of the front's "
            f"{len(front.points)} are distinct, undominated and keep {min_recall_share:.0%} of the "
            "best recall. Request fewer, evaluate more points, or train for longer."
        )
    points, vectors = list(eligible.values()), _normalize_axes(list(eligible))
    selected = (
        _select_evenly_spaced(vectors, count)
        if len(front.axes) == 2
        else _select_farthest_points(vectors, count)
    )
    return [points[index] for index in sorted(selected)]


def _get_recall(point: Point) -> float:
    return point.metrics["recall"].value or 0.0


def _normalize_axes(vectors: list[ObjectiveVector]) -> list[ObjectiveVector]:
    """Divide each axis by its range, so that distances do not depend on a metric's scale."""
    spans = [max(axis) - min(axis) or 1.0 for axis in zip(*vectors, strict=True)]
    return [tuple(x / span for x, span in zip(vector, spans, strict=True)) for vector in vectors]


def _select_evenly_spaced(vectors: list[ObjectiveVector], count: int) -> list[int]:
    """Select a curve's endpoints, and the points between that minimize the sum of squared gaps."""
    arc_lengths = list(accumulate((dist(*pair) for pair in pairwise(vectors)), initial=0.0))
    best = [(0.0, [0])] + [(inf, [])] * (len(arc_lengths) - 1)  # (cost, path) ending at each point
    for _ in range(count - 1):
        best = [
            min(
                (
                    (cost + (arc_lengths[end] - arc_lengths[previous]) ** 2, [*path, end])
                    for previous, (cost, path) in enumerate(best[:end])
                ),
                default=(inf, []),
            )
            for end in range(len(arc_lengths))
        ]
    return best[-1][1]


def _select_farthest_points(vectors: list[ObjectiveVector], count: int) -> list[int]:
    """Farthest-point sampling, for three or more axes, where the points have no order."""
    selected = [0]
    while len(selected) < count:
        distances = [min(dist(vector, vectors[index]) for index in selected) for vector in vectors]
        selected.append(distances.index(max(distances)))
    return selected

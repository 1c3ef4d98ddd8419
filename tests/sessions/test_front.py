from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from offab.errors import InputError
from offab.sessions.front import (
    Front,
    MetricEstimate,
    Point,
    compute_hypervolume,
    is_dominated,
    make_preference_grid,
    spread,
)


def make_front(*vectors):
    axes = ("recall", "od", "tail")[: len(vectors[0])]
    points = [
        Point(
            preference=(index,),
            metrics={axis: MetricEstimate(value=x) for axis, x in zip(axes, vector, strict=True)},
            dominated=is_dominated(vector, vectors),
        )
        for index, vector in enumerate(vectors)
    ]
    other_fields = {"reference": (), "hypervolume": 0, "popularity": {}, "sessions": 1, "clicks": 1}
    return Front(k=20, objectives=axes, axes=axes, points=points, **other_fields)


def get_indices(points):
    return [point.preference[0] for point in points]


def test_hypervolume_of_a_staircase():
    vectors = [(3, 1), (2, 2), (1, 3), (1, 1)]
    assert compute_hypervolume(vectors, (0, 0)) == 6
    assert compute_hypervolume(vectors, (1, 1)) == 1
    assert [is_dominated(vector, vectors) for vector in vectors] == [False, False, False, True]


@given(st.data(), st.integers(1, 3))
def test_hypervolume_counts_the_unit_cells_that_some_point_covers(data, axes):
    vectors = data.draw(st.lists(st.tuples(*[st.integers(0, 5)] * axes), max_size=6))
    covered = [
        cell
        for cell in product(range(2, 6), repeat=axes)
        if cell in vectors or is_dominated(cell, vectors)
    ]
    assert compute_hypervolume(vectors, (1,) * axes) == len(covered)


@pytest.mark.parametrize(
    ("objectives", "max_points", "expected_count"), [(2, 2, 2), (2, 21, 21), (3, 20, 15)]
)
def test_the_grid_runs_from_corner_to_corner(objectives, max_points, expected_count):
    grid = make_preference_grid(objectives, max_points)
    assert len(set(grid)) == expected_count
    assert grid[0][0] == grid[-1][-1] == 1
    assert [sum(vector) for vector in grid] == pytest.approx([1] * expected_count, abs=1e-5)


def test_spread_is_even_in_the_metrics_when_points_are_clustered():
    coordinates = [0, 0.01, 0.02, 0.03, 0.24, 0.3, 0.5, 0.76, 0.98, 1]
    front = make_front(*[(0.9 - 0.4 * x, 0.01 * x) for x in coordinates])
    assert get_indices(spread(front, 5)) == [0, 4, 6, 7, 9]


def test_spread_excludes_dominated_duplicate_and_low_recall_points():
    front = make_front((0.8, 0.1), (0.8, 0.1), (0.6, 0.1), (0.6, 0.3), (0.5, 0.4), (0.1, 0.9))
    assert get_indices(spread(front, 3)) == [1, 3, 4]
    assert get_indices(spread(front, 4, min_recall_share=0))[-1] == 5
    with pytest.raises(InputError, match="only 3 of the front's 6"):
        spread(front, 4)


def test_spread_takes_the_corners_of_a_surface():
    front = make_front((0.9, 0, 0), (0.8, 0.1, 0.1), (0.6, 1, 0), (0.6, 0, 1))
    assert get_indices(spread(front, 3)) == [0, 2, 3]

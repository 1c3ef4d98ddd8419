"""The analysis of a screening test, on simulated rows in memory."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from benchmarks.screening.daily_looks import SimulatedTest, make_null_world
from benchmarks.screening.shop import Shop
from benchmarks.worlds.make_retrieval import Settings, World
from offab.experiments.screening.blocks import ResponseColumn, RowPolicy
from offab.experiments.screening.error_rates import compute_alpha_share
from offab.stats.shrinkage import combine_with_predictions

NAMES = ("production", "svd-24-0.5", "svd-13-0.5", "popular")


@pytest.fixture(scope="module")
def world():
    world = World(Settings(layout="tables", user_count=400, item_count=300, pool_size=15))
    world.click_probability = np.minimum(3 * world.click_probability, 0.9)
    return world


def make_test(world, seed=0, user_count=2_000, lists=None, planned_days=2):
    lists = lists or {name: world.get_top_items(name) for name in NAMES}
    return SimulatedTest(
        Shop.create(world, user_count, user_count, seed, lists=lists), planned_days
    )


def get_relative_uplifts(progress):
    return np.array([arm.effects[0].uplift / arm.effects[0].baseline for arm in progress.arms])


def hide_production(block):
    return replace(block, served=[None, *block.served[1:]], baseline=None)


@pytest.mark.parametrize("edit_block", [replace, hide_production])
def test_the_estimate_is_unbiased_and_its_error_is_right_during_a_ramp_up(world, edit_block):
    scores = []
    for seed in range(25):
        test = make_test(world, seed)
        for served_share in (0.3, 1):
            test.serve_day(test.assign_policies(0.4, served_share))
        progress = test.analyze_days(edit_block)
        errors = get_relative_uplifts(progress) - list(test.shop.compute_uplifts().values())
        effects = [arm.effects[0] for arm in progress.arms]
        scores += list(errors / [effect.standard_error / effect.baseline for effect in effects])
    assert abs(np.mean(scores)) < 0.4
    assert 0.75 < np.std(scores) < 1.2


def test_a_reordering_is_measured_by_the_curve_that_the_arms_reveal(world):
    items = world.get_top_items("production")
    rates = np.take_along_axis(world.click_probability, items, 1)
    best_first = np.take_along_axis(items, np.argsort(-rates, axis=1), 1)
    lists = {
        "production": items,
        "sorted": best_first,
        "reversed": best_first[:, ::-1],
        "copy": items,
    }
    test = make_test(world, user_count=10_000, lists=lists, planned_days=1)
    test.serve_day(test.assign_policies(0.3))
    progress = test.analyze_days()
    expected = list(test.shop.compute_uplifts().values())
    assert get_relative_uplifts(progress) == pytest.approx(expected, abs=0.03)
    assert progress.arms[2].effects[0].uplift == pytest.approx(0, abs=1e-9)
    assert [arm.status for arm in progress.arms] == ["proven", "worse", "running"]
    assert progress.arms_to_drop == ["reversed"]


def test_a_dropped_arm_keeps_its_own_days_and_its_decision(world):
    test = make_test(world, user_count=8_000, planned_days=1)
    policies = test.assign_policies(0.5)
    test.serve_day(policies)
    first = test.analyze_days().arms[2]
    test.serve_day(np.where(policies == 3, 0, policies))
    progress = test.analyze_days()
    assert [arm.days for arm in progress.arms] == [2, 2, 1]
    assert (progress.arms[2].status, progress.arms[2].decided_on) == ("worse", first.decided_on)
    assert progress.arms[2].effects[0].uplift == pytest.approx(first.effects[0].uplift, rel=0.05)
    assert progress.alerts == []


def test_users_who_change_arms_every_day_prove_nothing(world):
    test = make_test(world, user_count=8_000)
    for _ in range(2):
        test.serve_day(test.shop.rng.permutation(test.assign_policies(0.5)))
    progress = test.analyze_days()
    assert [alert.code for alert in progress.alerts] == ["users_in_several_arms"]
    assert {arm.status for arm in progress.arms} == {"running"}


def hide_earlier_days(block):
    return replace(block, earlier_totals={"click": 0 * block.earlier_totals["click"]})


@pytest.mark.parametrize("edit_block", [replace, hide_production, hide_earlier_days])
def test_arms_that_get_the_keener_users_prove_no_gain(world, edit_block):
    world = make_null_world(world, 0)
    test = make_test(world, user_count=8_000, planned_days=1)
    is_keen = world.click_probability.mean(axis=1) > world.click_probability.mean()
    test.serve_day(test.assign_policies(0.6) * is_keen[test.shop.profiles])
    progress = test.analyze_days(edit_block)
    assert [alert.code for alert in progress.alerts] == ["arms_differ"]
    assert get_relative_uplifts(progress).min() > 0.05
    assert {arm.status for arm in progress.arms} == {"running"}


@pytest.mark.parametrize("edit_block", [replace, hide_production, hide_earlier_days])
@pytest.mark.parametrize("swapped_arms", [(1, 2), (1, 0)])
def test_an_arm_whose_own_users_differ_is_neither_proven_nor_dropped(
    world, edit_block, swapped_arms
):
    """Arm 1 gets the users who click more, from arm 2 or from production."""
    world = make_null_world(world, 0)
    is_frequent = np.arange(400) % 2 == 0
    world.click_probability = world.click_probability * np.where(is_frequent, 1, 0.4)[:, None]
    test = make_test(world, user_count=12_000, planned_days=1)
    policies, is_frequent = test.assign_policies(0.6), is_frequent[test.shop.profiles]
    first, second = swapped_arms
    is_swapped = np.isin(policies, swapped_arms) if second else policies == first
    test.serve_day(np.where(is_swapped, np.where(is_frequent, first, second), policies))
    progress = test.analyze_days(edit_block)
    [alert] = progress.alerts
    assert alert.code == "arms_differ"
    assert f"{NAMES[1]} by +" in alert.message
    assert get_relative_uplifts(progress)[0] > 0.05
    assert {arm.status for arm in progress.arms} == {"running"}
    first_effect, _, last_effect = (arm.effects[0] for arm in progress.arms)
    assert last_effect.bias < first_effect.bias / 2


def test_an_arm_that_is_never_served_raises_an_alert(world):
    test = make_test(world)
    policies = test.assign_policies(0.4)
    for served, names in ((0 * policies, NAMES[1:]), (policies % 3, NAMES[3:])):
        test.serve_day(served)
        [alert] = test.analyze_days().alerts
        assert alert.code == "arm_not_served"
        assert f"no row of {', '.join(names)} on" in alert.message
    test.serve_day(policies)
    assert test.analyze_days().alerts == []


def truncate_lists(block, lengths, is_declared, scroll_depths=None):
    """Return `block` with each arm's first `lengths` positions, as far as each user scrolls."""
    served_lengths = np.array(lengths)[block.arm]
    if scroll_depths is not None:
        served_lengths = np.minimum(served_lengths, scroll_depths[block.user])
    rows = np.flatnonzero(block.position < served_lengths)
    served = []
    for policy, length in zip(block.served, lengths if is_declared else [5] * 4, strict=True):
        marginals = policy.marginals[rows].multiply(np.arange(5) < length).tocsr()
        marginals.eliminate_zeros()
        served.append(RowPolicy(marginals, np.full(len(rows), length), policy.uses_baseline[rows]))
    ones = np.ones(len(rows))
    return replace(
        block,
        **{name: getattr(block, name)[rows] for name in ("user", "day", "position", "arm")},
        request_shares=1 / served_lengths[rows],
        responses={"click": ResponseColumn(block.responses["click"].values[rows], ones)},
        counts={"click": ones},
        served=served,
        baseline=served[0],
    )


@pytest.mark.parametrize(
    ("lengths", "is_declared", "is_production_known", "has_scrolling"),
    [
        ((5, 2, 5, 4), True, True, False),
        ((3, 5, 3, 2), True, True, True),
        ((5, 2, 5, 4), True, False, False),
        ((5, 2, 5, 4), False, True, True),
        ((3, 5, 3, 2), False, True, False),
        ((3, 5, 3, 2), False, False, False),
    ],
)
def test_lists_of_unequal_lengths_are_compared_by_their_total_response(
    world, lengths, is_declared, is_production_known, has_scrolling
):
    scores, attention = [], world.attention * (1 - np.arange(5) / 5 * has_scrolling)
    for seed in range(8):
        test = make_test(world, seed, user_count=4_000)
        test.serve_day(test.assign_policies(0.5))
        depths = test.shop.rng.integers(1, 6, 4_000) if has_scrolling else None
        truncate = partial(
            truncate_lists, lengths=lengths, is_declared=is_declared, scroll_depths=depths
        )
        edit_block = replace if is_production_known else hide_production
        progress = test.analyze_days(
            lambda block, truncate=truncate, edit_block=edit_block: edit_block(truncate(block))
        )
        assert [alert.code for alert in progress.alerts] == ["list_lengths_differ"] * (
            not is_declared
        )
        weights = np.bincount(test.shop.profiles, test.shop.visit_rates)
        totals = np.array(
            [
                weights
                @ np.take_along_axis(world.click_probability, items, 1)[:, :length]
                @ attention[:length]
                for items, length in zip(test.shop.lists.values(), lengths, strict=True)
            ]
        )
        errors = get_relative_uplifts(progress) - (totals[1:] / totals[0] - 1)
        effects = [arm.effects[0] for arm in progress.arms]
        scores.append(errors / [effect.standard_error / effect.baseline for effect in effects])
    assert np.abs(np.mean(scores, axis=0)).max() < 1.2
    assert np.std(scores) < 1.4


def test_an_arm_that_served_other_lists_does_not_count(world):
    test = make_test(world)
    policies = test.assign_policies(0.4)
    test.serve_day(np.where(policies == 3, 0, policies))

    def mislabel_rows(block):
        return replace(block, arm=np.where(policies[block.user] == 3, 3, block.arm))

    progress = test.analyze_days(mislabel_rows)
    assert [alert.code for alert in progress.alerts] == ["arm_mismatch"]
    assert [len(arm.effects) for arm in progress.arms] == [1, 1, 0]


@pytest.mark.parametrize("change", ["order", "few items"])
def test_an_arm_near_production_that_served_productions_lists_does_not_count(world, change):
    production = world.get_top_items("production")
    items = production[:, ::-1]
    if change == "few items":
        items = production.copy()
        items[::3, 0] = [np.setdiff1d(np.arange(6), row)[0] for row in production[::3]]
    test = make_test(world, lists={"production": production, "near": items, "served": items})
    policies = test.assign_policies(0.4)
    test.serve_day(np.where(policies == 1, 0, policies))
    progress = test.analyze_days(lambda block: replace(block, arm=policies[block.user]))
    assert [alert.code for alert in progress.alerts] == ["arm_mismatch"]
    assert [len(arm.effects) for arm in progress.arms] == [0, 1]


def test_decisions_are_withdrawn_when_a_corrected_log_does_not_support_them(world):
    order = np.argsort(-world.click_probability, axis=1)
    lists = {"production": world.get_top_items("production"), "good": order[:, :5]}
    lists |= {"bad": order[:, -5:], "copy": lists["production"]}
    test = make_test(world, lists=lists, planned_days=1)
    test.serve_day(test.assign_policies(0.5))
    for _ in range(2):
        assert [arm.status for arm in test.analyze_days().arms] == ["proven", "worse", "running"]

    def equalize_responses(block):
        column = replace(block.responses["click"], values=(block.position == 0) * 1.0)
        return replace(block, responses={"click": column})

    arms = test.analyze_days(equalize_responses).arms
    assert {(arm.status, arm.decided_on) for arm in arms} == {("running", None)}


def test_the_undecided_arms_are_inconclusive_after_the_longest_duration(world):
    test = make_test(make_null_world(world, 0))
    test.test = test.test.model_copy(update={"max_days": 3})
    statuses = []
    for _ in range(3):
        test.serve_day(test.assign_policies(0.1))
        statuses.append((progress := test.analyze_days()).status)
    assert statuses == ["running", "running", "complete"]
    assert {arm.status for arm in progress.arms} == {"inconclusive"}


@pytest.mark.parametrize("planned_days", [1, 7, 28])
def test_the_days_spend_the_error_rate_exactly(planned_days):
    shares = [compute_alpha_share(days, planned_days, 35) for days in range(1, 36)]
    assert sum(shares) == pytest.approx(1)


@pytest.mark.parametrize(
    ("bias", "spread", "max_width"), [(0, 0.3, 0.7), (0, 1, 0.9), (6, 4, 1.05)]
)
def test_predictions_narrow_the_intervals_only_as_far_as_they_are_right(bias, spread, max_width):
    rng, ones, scores, widths = np.random.default_rng(0), np.ones(19), [], []
    for _ in range(40):
        truth = rng.normal(size=19)
        predictions = truth + bias + spread * rng.normal(size=19)
        estimates = truth + rng.normal(size=19)
        means, covariance = combine_with_predictions(estimates, ones, np.eye(19), predictions, ones)
        widths.append(np.sqrt(covariance.diagonal()))
        scores.append((means - truth) / widths[-1])
    assert np.mean(np.abs(scores) < 1.96) >= 0.92
    assert np.mean(widths) < max_width


def test_a_contender_that_gets_no_response_at_all_is_dropped(world):
    test = make_test(world, user_count=4_000, planned_days=1)
    test.serve_day(test.assign_policies(0.4))

    def remove_responses(block):
        column = block.responses["click"]
        column = replace(column, values=column.values * (block.arm != 1))
        return replace(block, responses={"click": column}, served=[None] * 4, baseline=None)

    assert test.analyze_days(remove_responses).arms[0].status == "worse"

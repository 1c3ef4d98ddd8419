"""The seeds and the parameters that a `python` policy's function gets."""

import pandas as pd

from tests.policies.ranking import (
    POOLS,
    assert_equal_estimates,
    evaluate,
    get_estimates,
    get_reasons,
    make_table_policy,
)


def add_noise(contexts, positions, rng, pool):
    return pool.p_click + rng.random(len(pool))


def blend(contexts, positions, rng, pool, temperature=1):
    return pool.p_click + temperature * pool.p_buy


def make_function_policy(function, **settings):
    return {"kind": "python", "callable": function, "pool": True, "sampling": "softmax"} | settings


def test_random_scores_do_not_depend_on_the_order_of_the_batch():
    name = f"{__name__}:add_noise"
    soft, top = make_function_policy(name), make_function_policy(name, sampling="top_k")
    forward, backward = evaluate({"soft": soft, "top": top}), evaluate({"top": top, "soft": soft})
    pd.testing.assert_frame_equal(get_estimates(forward), get_estimates(backward))


def test_a_grid_key_that_is_both_a_setting_and_a_parameter_needs_a_prefix():
    prefixed_grid = {"parameters.temperature": [3], "policy.temperature": [0.1]}
    scores = POOLS.p_click + 3 * POOLS.p_buy
    evaluation = evaluate(
        {
            "bare": make_function_policy(blend, grid={"temperature": [3]}),
            "prefixed": make_function_policy(blend, grid=prefixed_grid),
            "greedy": make_function_policy(blend, sampling="top_k", grid={"temperature": [3]}),
            "softmax": make_table_policy(scores, sampling="softmax", temperature=0.1),
            "top_k": make_table_policy(scores),
        }
    )
    assert "Write parameters.temperature or" in get_reasons(evaluation)["bare[temperature=3]"]
    prefixed_name = "prefixed[parameters.temperature=3,policy.temperature=0.1]"
    assert_equal_estimates(evaluation, {prefixed_name: "softmax", "greedy[temperature=3]": "top_k"})

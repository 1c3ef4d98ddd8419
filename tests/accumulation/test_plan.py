"""The choice of the gate's estimator, caps and weights for a response."""

import numpy as np
import pytest

from offab import InputError
from offab.accumulation.plan import plan_response
from offab.metrics.responses import Response
from offab.propensity.logging_spec import LoggingKind, LoggingSpec
from offab.reward.summary import ExaminationModel, ResponseSummary


def build_plan(
    kind=LoggingKind.RANDOMIZED, level="item", position_count=3, is_signed=False, **options
):
    shares = np.full(position_count, 1 / position_count)
    identity = np.eye(position_count)
    examination = ExaminationModel(
        np.ones(position_count), shares, identity, identity, 0, "assumed"
    )
    summary = ResponseSummary(0.1, 0.1, 10_000, 1, is_signed, examination)
    defaults = {"uses_model": True, "weight_kind": None, "allow_pooling": True}
    return plan_response(
        Response("click", level),
        summary,
        logging=LoggingSpec(kind, {}, None, None, True, False, []),
        assumed_model_error=0.06,
        **defaults | options,
    )


@pytest.mark.parametrize(
    ("options", "estimator", "is_uncovered_mass_exact"),
    [
        ({}, "dr_pooled", True),
        ({"kind": LoggingKind.TOP_K}, "dr_pooled", True),
        ({"kind": LoggingKind.UNKNOWN}, "dr_pooled", False),
        ({"kind": LoggingKind.LOGGED}, "dr_paired", False),
        ({"allow_pooling": False}, "dr_paired", True),
        ({"position_count": 1}, "dr_paired", True),
        ({"is_signed": True}, "dr_paired", True),
        ({"is_signed": True, "weight_kind": "position_based"}, "dr_pooled", True),
        ({"weight_kind": "cascade"}, "dr_paired", False),
        ({"uses_model": False}, "is_paired", False),
        ({"uses_model": False, "level": "request"}, "is_lists", False),
    ],
)
def test_the_estimator_follows_what_is_known(options, estimator, is_uncovered_mass_exact):
    plan = build_plan(**options)
    assert (plan.estimator, plan.is_uncovered_mass_exact) == (estimator, is_uncovered_mass_exact)


def test_both_caps_are_the_proof_cap_without_a_model():
    ranking_cap, proof_cap = build_plan().caps
    assert ranking_cap < proof_cap
    assert build_plan(uses_model=False).caps == (proof_cap, proof_cap)


def test_position_based_weights_are_refused_for_logged_propensities():
    with pytest.raises(InputError, match="position_based needs every item's probability"):
        build_plan(LoggingKind.LOGGED, weight_kind="position_based")

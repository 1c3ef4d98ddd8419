"""Builders of synthetic results of any size, with every optional field set."""

import datetime as dt
import json
import math
import random
from itertools import product
from statistics import NormalDist

from offab import results as r
from offab.results.online import OnlineEffect, OnlineProgress
from offab.results.queue import QueuePlacement

RECORD_FIELDS = {
    "run_id": "run-1",
    "project": "shop",
    "batch": "sweep",
    "date": dt.date(2026, 3, 14),
    "first_day": dt.date(2026, 3, 1),
    "started_at": dt.datetime(2026, 3, 15, 6, tzinfo=dt.UTC),
    "dry_run": False,
    "quality": [r.QualityCheck(name="no duplicates", passed=True)],
}
ESTIMATORS = ["is", "cis", "snips", "ncis", "piece_ncis", "point_ncis", "beta_ips", "dm", "dr"]


def make_uplift_fields(uplift, half_width=0.002):
    return {"uplift": uplift, "uplift_low": uplift - half_width, "uplift_high": uplift + half_width}


def make_decision(name, verdict="promote", uplift=0.005, **changes):
    fields = {
        "candidate": name,
        "version": "v7",
        "verdict": verdict,
        "estimator": "dr",
        "reasons": [r.Reason(code="some_code", message=f"Why {name}.", remedy="Log more.")],
        "expected_uplift": 0.8 * uplift,
        "p_value": 0.002,
        "guardrails": [
            r.Guardrail(
                metric="order",
                limit=-0.0005,
                status="kept",
                **make_uplift_fields(uplift / 5, 0.0005),
            )
        ],
        "online_test": r.OnlineTest(users_per_group=12_345, days=9),
    }
    return r.Decision(**fields | make_uplift_fields(uplift) | changes)


def make_invalid_decision(name):
    reason = r.Reason(code="invalid_input", message="Its table has no column 'score'.")
    return r.Decision(candidate=name, version="v1", verdict="unreliable", reasons=[reason])


def make_diagnostics(decision, rng, days, segments):
    def draw_uplift_fields():
        return make_uplift_fields(decision.uplift + rng.gauss(0, 0.001), 0.004)

    dates = [str(RECORD_FIELDS["date"] - dt.timedelta(days=n)) for n in reversed(range(days))]
    labels = {"day": dates, "position": "12345", "device": segments}
    return r.Diagnostics(
        candidate=decision.candidate,
        rows=200_000,
        effective_sample_size=81_000.4,
        mean_weight=1.002,
        max_weight=41.5,
        cap=20,
        model_share=0.012,
        weights=[
            r.WeightBin(upper=u, rows=n) for u, n in [(0.5, 900), (2, 3000), (8, 70), (None, 1)]
        ],
        by_cap=[r.CapPoint(cap=cap, **draw_uplift_fields()) for cap in (1, 3, 10, 30, None)],
        slices=[
            r.Slice(dimension=d, label=x, rows=99, **draw_uplift_fields())
            for d in labels
            for x in labels[d]
        ],
    )


def make_result(decisions, days=14, segments=("phone", "desktop"), **changes):
    rng = random.Random(0)
    estimated = [decision for decision in decisions if decision.uplift is not None]
    bins = [r.CalibrationBin(predicted=p, observed=p * 1.02, rows=99) for p in (0.02, 0.05, 0.1)]
    fields = {
        "rows": 200_000,
        "users": 4_000,
        "goal": "click",
        "directions": {"click": "up", "order": "up"},
        "top": 5,
        "production": {"click": 0.05, "order": 0.01},
        "decisions": decisions,
        "estimates": [
            r.Estimate(
                candidate=d.candidate,
                metric="click",
                estimator=name,
                value=0.05 + d.uplift,
                **make_uplift_fields(d.uplift),
            )
            for d in estimated
            for name in ESTIMATORS
        ],
        "diagnostics": [make_diagnostics(decision, rng, days, segments) for decision in estimated],
        "reward_models": [
            r.RewardQuality(metric="click", model="ridge", rows=9_000, auc=0.71, calibration=bins)
        ],
        "provenance": r.Provenance(
            code_version="1.0", seed=0, settings={"gate": {"top": 5, "unset": None}}
        ),
        "queue": r.QueueChanges(queued=[d.candidate for d in decisions if d.verdict == "promote"]),
        "report": "runs/run-1/sweep/report.html",
    }
    return r.RunResult(**RECORD_FIELDS | fields | changes)


def make_batch_result(size, **changes):
    """Return five promoted candidates, then held and rejected ones, then an invalid one."""
    decisions = []
    for index in range(size - 1):
        uplift = 0.008 - 0.016 * index / size
        verdict = "promote" if index < 5 else "hold" if uplift > -0.002 else "reject"
        decisions.append(make_decision(f"m{index + 1}", verdict, uplift, rank=index + 1))
    return make_result([*decisions, make_invalid_decision("faulty")], **changes)


def make_full_result(**changes):
    """Return a sweep with a separate baseline, reviews, queue placements and an online test."""
    assumption = r.Reason(
        code="deterministic_production",
        message="Production never randomises, so the estimate relies on the reward model.",
        remedy="Check it with `offab explore shop --batch sweep`.",
    )
    decisions = []
    for alpha, boost in product((0.25, 0.5, 1.0, 2.0), ("none", "fresh", "cheap")):
        uplift = 0.006 - 0.003 * abs(math.log2(alpha)) - 0.0011 * len(boost) % 0.003
        decisions.append(
            make_decision(
                f"blend[alpha={alpha:g},boost={boost}]",
                "hold" if uplift > -0.002 else "reject",
                uplift,
                estimator="dr_pooled",
                chance_better=NormalDist().cdf(uplift / 0.003),
                biases=[r.Bias(name="reward model", low=-0.001, high=0.0005)],
                sweep="blend",
                parameters={"alpha": alpha, "boost": boost},
            )
        )
    decisions.sort(key=lambda decision: -decision.uplift)
    review = {"verdict": "review", "reasons": [assumption], "assumptions": [assumption.code]}
    for index, change in enumerate([{"verdict": "promote"}] * 2 + [review] * 2):
        decisions[index] = decisions[index].model_copy(update=change)
    names = [decision.candidate for decision in decisions]
    placements = [
        QueuePlacement(candidate=names[0], state="withdrawn", message="ana withdrew it."),
        QueuePlacement(
            candidate=names[1], state="queued", position=2, message="It is number 2 in the queue."
        ),
        *(
            QueuePlacement(candidate=n, state="review", message="It awaits review.")
            for n in names[2:4]
        ),
    ]
    effects = [
        OnlineEffect(
            metric="click", role="goal", control=0.05, status="better", **make_uplift_fields(0.004)
        ),
        OnlineEffect(
            metric="order",
            role="guardrail",
            control=0.1,
            status="broken",
            **make_uplift_fields(-0.01),
        ),
    ]
    test = OnlineProgress(
        candidate="ranker",
        version="v2",
        arm="b",
        date=RECORD_FIELDS["date"],
        status="running",
        days=3,
        users=5_100,
        control_users=5_050,
        effects=effects,
        alerts=[r.Reason(code="guardrail_broken", message="It lowers order.", remedy="Stop it.")],
        message="Day 3 of 7.",
    )
    warning = {"passed": False, "is_warning": True, "failing_rows": 12}
    fields = {
        "baseline": {"click": 0.0625, "order": 0.01},
        "queue": r.QueueChanges(queued=names[1:2], awaiting_review=names[2:4], places=placements),
        "pairs": r.Pairs(
            candidates=names[::-1],
            uplifts=[decision.uplift for decision in decisions[::-1]],
            margins=[[0.0004 + 0.00001 * j for j in range(i)] for i in range(len(names))],
        ),
        "position_bias": r.PositionBias(
            positions=[1, 2, 3, 4], attention=[1, 0.7, 0.5, 0.4], is_pooled=True, message="It fits."
        ),
        "repeat_effect": r.RepeatEffect(
            status="found", response="click", factors=[1, 0.9, 0.8], message="Responses change."
        ),
        "arm_assignment": r.ArmAssignment(
            status="not_random",
            ratios=[
                r.ArmRatio(arm="b", response="click", ratio=1.3, ratio_low=1.2, ratio_high=1.4)
            ],
            message="The arms differ.",
        ),
        "online": r.OnlineFindings(tests=[test]),
        "quality": [*RECORD_FIELDS["quality"], r.QualityCheck(name="price is positive", **warning)],
    }
    return make_result(decisions, **fields | changes)


UNSAFE_NAMES = [
    "<script>alert(1)</script>",
    '"><img src=x>',
    "'; drop table",
    "=1+1",
    "[/bold]{{ 7 }}",
]


def make_result_with_name(name):
    """Return a result in which every user-defined name is `name`."""
    check = r.QualityCheck(name=name, passed=True, message=name)
    notice = r.Reason(code="note", message=name, remedy=name)
    variants = [
        make_decision(name, sweep="NAME", parameters={"NAME": name}) for name in ("NAME", "another")
    ]
    variants[1] = variants[1].model_copy(update={"verdict": "hold"})
    pairs = r.Pairs(candidates=["NAME", "another"], uplifts=[0.005, 0.005], margins=[[], [0.001]])
    parts = {"segments": ("NAME", "other"), "quality": [check], "notices": [notice]}
    run = make_result(variants, pairs=pairs, **parts)
    text = run.model_dump_json()
    for word in "NAME", "click", "order", "device", "shop", "run-1", "v7", "gate", "ridge":
        text = text.replace(word, json.dumps(name)[1:-1] + ("2" if word == "order" else ""))
    return r.RunResult.model_validate_json(text).model_copy(update={"batch": name})

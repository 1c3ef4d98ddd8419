"""One day's analysis of a screening test: intervals, decisions and alerts."""

import datetime as dt
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from offab.config.metrics import Metric
from offab.experiments.screening.allocation import Allocation
from offab.experiments.screening.balance import Imbalance, measure_imbalance
from offab.experiments.screening.blocks import PRODUCTION_INDEX, ScreeningBlock
from offab.experiments.screening.error_rates import INTERVAL_ALPHA, compute_alpha_share
from offab.experiments.screening.estimator import Comparison, ScreeningEstimator
from offab.experiments.screening.list_lengths import ListLengths
from offab.experiments.screening.response_model import fit_response_models
from offab.metrics.responses import Response
from offab.results import Reason
from offab.results.screening import (
    ArmProgress,
    ArmStatus,
    ScreeningEffect,
    ScreeningProgress,
    ScreeningTest,
)
from offab.stats.constants import MIN_USERS
from offab.stats.multiplicity import apply_benjamini_hochberg

_ROUNDING_MARGIN = 1e-5  # relative to the baseline, so that a copy of production gains nothing
_SUPPORT_LEVEL = 0.95  # one-sided, for a fixed horizon: what an earlier decision must still reach

_NOT_BY_USER = Reason(
    code="users_in_several_arms",
    message="Most users of the arms were in another arm at their next visit. An item that a user "
    "rarely sees can seem better than it is, so nothing is proven.",
    remedy="Assign users by a hash of their id alone, and then stop this test and start another.",
)


def make_initial_progress(
    test: ScreeningTest, date: dt.date, changed: Mapping[str, str]
) -> ScreeningProgress:
    """Return the stored progress as the run for `date` knows it, before it reads the log.

    A backfill knows no later decision. `changed` gives, by arm, why its policy can't be loaded.
    """
    stored = test.progress
    if not (stored and stored.date <= date):
        decided = {
            arm.arm: arm
            for arm in (stored.arms if stored else ())
            if arm.decided_on and arm.decided_on <= date
        }
        arms = [decided.get(arm.arm) or ArmProgress.from_arm(arm) for arm in test.arms]
        stored = ScreeningProgress(
            number=test.number,
            date=date,
            status="waiting",
            planned_days=test.days,
            arms=arms,
            correlations=np.eye(len(arms)).tolist(),
        )
    if stored.status == "complete":
        return stored
    # `changed` isn't a decision: the arm resumes if its files are restored.
    arms = [
        arm
        if arm.decided_on
        else arm.model_copy(update={"status": "changed" if arm.arm in changed else "running"})
        for arm in stored.arms
    ]
    alerts = [
        Reason(
            code="contender_changed",
            message=f"The arm {arm.arm} can't be analyzed, because {changed[arm.arm]}.",
            remedy="Restore its files, or stop serving it. Give a table that is refreshed a "
            "{date} path.",
        )
        for arm in arms
        if arm.status == "changed"
    ]
    return stored.model_copy(update={"date": date, "arms": arms, "alerts": alerts})


def complete_progress(progress: ScreeningProgress, day: dt.date) -> ScreeningProgress:
    """Return `progress` at the test's end on `day`, when the running arms become inconclusive."""
    arms = [_set_status(arm, "inconclusive", day) for arm in progress.arms]
    return progress.model_copy(update={"status": "complete", "arms": arms})


@dataclass(frozen=True)
class ScreeningAnalysis:
    """The inputs of one analysis, besides the rows.

    Attributes:
        days: Those that the blocks' day indices refer to. All are complete.
        metrics: The goal, and then the guardrails that are responses.
        responses: By metric; two for a ratio.
    """

    test: ScreeningTest
    days: Sequence[dt.date]
    position_count: int
    metrics: Mapping[str, Metric]
    responses: Mapping[str, Sequence[Response]]
    false_discovery_rate: float
    declared_examination: np.ndarray | None = None

    def update_progress(
        self, progress: ScreeningProgress, blocks: Iterable[ScreeningBlock]
    ) -> ScreeningProgress:
        """Return `progress` after these days. `blocks` isn't empty, and is iterated repeatedly."""
        test = self.test
        allocation = Allocation.measure(blocks, len(self.days), self.position_count)
        alerts = [*progress.alerts, *self._list_serving_alerts(allocation)]
        alerts += _list_unserved_alerts(progress, allocation)
        if not (served_days := np.flatnonzero(allocation.shares.any(axis=0))).size:
            return progress.model_copy(update={"alerts": alerts})
        first_day, last_day = self.days[served_days[0]], self.days[served_days[-1]]
        day_count = (last_day - first_day).days + 1
        alpha_share = compute_alpha_share(day_count, test.days, test.max_days)
        responses = {entry.name: entry for entries in self.responses.values() for entry in entries}
        lengths = ListLengths.measure(blocks, allocation)
        models = fit_response_models(
            blocks, allocation, lengths, responses, self.declared_examination
        )
        estimator = ScreeningEstimator(
            blocks, allocation, lengths, models, self._list_impression_metrics()
        )
        arm_names = [arm.arm for arm in test.arms]
        imbalances = {
            name: measure_imbalance(estimator, blocks, name, arm_names) for name in responses
        }
        alerts += _list_length_alerts(arm_names, lengths)
        alerts += [alert for imbalance in imbalances.values() for alert in imbalance.alerts]
        arms = [
            self._reopen_if_unsupported(
                self._estimate_arm(arm, index, estimator, allocation, imbalances, alpha_share)
            )
            for index, arm in enumerate(map(self._reset_if_goal_changed, progress.arms), start=1)
        ]
        if allocation.is_assigned_by_user:
            arms = self._decide_arms(arms, alpha_share, last_day)
        progress = ScreeningProgress(
            number=test.number,
            date=progress.date,
            status="running",
            first_day=first_day,
            last_day=last_day,
            days=day_count,
            planned_days=test.days,
            arms=arms,
            correlations=estimator.compute_correlations().round(3).tolist(),
            alerts=alerts,
        )
        is_over = (self.days[-1] - first_day).days + 1 >= test.max_days
        if is_over or all(arm.decided_on for arm in arms):
            return complete_progress(progress, last_day)
        return progress

    def _list_impression_metrics(self) -> list[str]:
        return [
            name
            for name, metric in self.metrics.items()
            if not metric.any and (metric.per or self.responses[name][0].level) == "item"
        ]

    def _list_serving_alerts(self, allocation: Allocation) -> list[Reason]:
        alerts = [] if allocation.is_assigned_by_user else [_NOT_BY_USER]
        for arm, is_mismatched in zip(self.test.arms, allocation.is_mismatched[1:], strict=True):
            if days := [str(self.days[index]) for index in np.flatnonzero(is_mismatched).tolist()]:
                reason = Reason(
                    code="arm_mismatch",
                    message=f"The arm {arm.arm} didn't show the lists of {arm.candidate} on over a "
                    "tenth of its rows, or of those where they differ from production's, so its "
                    f"rows don't count on {', '.join(days)}.",
                    remedy="Serve the candidate as it is declared, and declare any filter under "
                    "`unavailable`.",
                )
                alerts.append(reason)
        return alerts

    def _estimate_arm(
        self,
        arm: ArmProgress,
        index: int,
        estimator: ScreeningEstimator,
        allocation: Allocation,
        imbalances: Mapping[str, Imbalance],
        alpha_share: float,
    ) -> ArmProgress:
        user_count = int(allocation.user_counts[index])

        def estimate_effect(comparison: Comparison, name: str) -> ScreeningEffect | None:
            responses = [response.name for response in self.responses[name]]
            effect = estimator.estimate_effect(comparison, name, self.metrics[name], responses)
            if effect is None:
                return None
            bias = abs(effect.baseline) * sum(
                imbalances[response].compute_bias(
                    index, estimator.compute_response_shares(comparison, response)
                )
                for response in responses
            )
            quantile = -special.stdtrit(effect.degrees_of_freedom, INTERVAL_ALPHA * alpha_share / 2)
            margin = bias + float(quantile) * effect.standard_error
            changes = {
                "bias": bias,
                "uplift_low": effect.uplift - margin,
                "uplift_high": effect.uplift + margin,
                "has_few_responses": effect.has_few_responses or user_count < MIN_USERS,
            }
            return effect.model_copy(update=changes)

        effects = [estimate_effect(Comparison(index), name) for name in self.metrics]
        if not (goal := effects[0]):
            return arm
        reference = Comparison(index, "reference")
        changes = {
            "users": user_count,
            "days": int(np.count_nonzero(allocation.shares[index])),
            "effects": list(filter(None, effects)),
            "ranking_effect": estimate_effect(reference, goal.metric) if goal.is_pooled else None,
        }
        return arm.model_copy(update=changes)

    def _reset_if_goal_changed(self, arm: ArmProgress) -> ArmProgress:
        """Return `arm` without its effects and its decision, if they are for another goal."""
        if not arm.effects or next(iter(self.metrics)) == arm.effects[0].metric:
            return arm
        return _clear_decision(arm).model_copy(update={"effects": [], "ranking_effect": None})

    def _reopen_if_unsupported(self, arm: ArmProgress) -> ArmProgress:
        """Clear a decision that the rows no longer support, as after a correction of the log."""
        if arm.status == "proven":
            is_supported = self._compute_p_value(arm) < 1 - _SUPPORT_LEVEL
        else:
            is_supported = any(self._is_loss(_narrow_interval(effect)) for effect in arm.effects)
        return arm if is_supported else _clear_decision(arm)

    def _decide_arms(
        self, arms: list[ArmProgress], alpha_share: float, day: dt.date
    ) -> list[ArmProgress]:
        """Each analysis controls its share of the false discovery rate, so their union does too."""
        p_values = np.array([self._compute_p_value(arm) for arm in arms])
        are_discoveries = apply_benjamini_hochberg(
            p_values, self.false_discovery_rate * alpha_share
        )
        are_discoveries &= p_values < INTERVAL_ALPHA * alpha_share / 2
        decided = []
        for arm, is_discovery in zip(arms, are_discoveries, strict=True):
            losses = [
                self.metrics[effect.metric].role for effect in arm.effects if self._is_loss(effect)
            ]
            if losses:
                arm = _set_status(arm, "worse" if losses[0] == "goal" else "broken", day)
            decided.append(_set_status(arm, "proven", day) if is_discovery else arm)
        return decided

    def _compute_p_value(self, arm: ArmProgress) -> float:
        """Return the one-sided p-value of a gain over the baseline, and over any reference."""
        if not arm.effects or arm.effects[0].has_few_responses:
            return 1.0
        sign, p_values = self.metrics[arm.effects[0].metric].sign, []
        for effect in filter(None, (arm.effects[0], arm.ranking_effect)):
            excess = sign * effect.uplift - effect.bias - _ROUNDING_MARGIN * abs(effect.baseline)
            statistic = excess / effect.standard_error if effect.standard_error else -np.inf
            p_values.append(float(special.stdtr(effect.degrees_of_freedom, -statistic)))
        return max(p_values)

    def _is_loss(self, effect: ScreeningEffect) -> bool:
        """Return whether the whole interval is worse than 0, or than a guardrail's margin."""
        if not (metric := self.metrics.get(effect.metric)):  # it was removed from the settings
            return False
        ends = (metric.sign * (end or 0) for end in (effect.uplift_low, effect.uplift_high))
        margin = (metric.margin if metric.role == "guardrail" else 0) + _ROUNDING_MARGIN
        return not effect.has_few_responses and max(ends) < -margin * abs(effect.baseline)


def _list_unserved_alerts(progress: ScreeningProgress, allocation: Allocation) -> list[Reason]:
    """Return an alert for the running arms that have no row on any of the test's days."""
    row_counts = allocation.row_counts[1:].sum(axis=1)
    names = [
        arm.arm
        for arm, row_count in zip(progress.arms, row_counts, strict=True)
        if arm.status == "running" and not row_count
    ]
    alert = Reason(
        code="arm_not_served",
        message=f"The log has no row of {', '.join(names)} on the test's days.",
        remedy="Serve each arm to its share of the users, and log its name exactly as planned.",
    )
    return [alert] if names else []


def _list_length_alerts(arm_names: Sequence[str], lengths: ListLengths) -> list[Reason]:
    arms = [
        f"{arm_names[index - 1]} has {lengths.rows_per_request[index].sum():.1f}"
        for index in np.flatnonzero(lengths.is_irregular).tolist()
    ]
    alert = Reason(
        code="list_lengths_differ",
        message="Some arms fill other positions than production, and their declarations don't "
        f"explain it. Production has {lengths.rows_per_request[PRODUCTION_INDEX].sum():.1f} rows "
        f"for each request, and {', '.join(arms)}. Each of these arms is estimated as it was "
        "served, from its own rows alone, so its interval is wider.",
        remedy="Serve and log as many positions in every arm as in production.",
    )
    return [alert] if arms else []


def _narrow_interval(effect: ScreeningEffect) -> ScreeningEffect:
    """Return `effect` with each end of its interval at _SUPPORT_LEVEL."""
    quantile = float(special.stdtrit(effect.degrees_of_freedom, _SUPPORT_LEVEL))
    margin = effect.bias + quantile * effect.standard_error
    changes = {"uplift_low": effect.uplift - margin, "uplift_high": effect.uplift + margin}
    return effect.model_copy(update=changes)


def _clear_decision(arm: ArmProgress) -> ArmProgress:
    changes = {"status": "running", "decided_on": None}
    return arm.model_copy(update=changes) if arm.decided_on else arm


def _set_status(arm: ArmProgress, status: ArmStatus, day: dt.date) -> ArmProgress:
    """A decision replaces no other, except that a proven arm may still break a guardrail."""
    if arm.status == "running" or (arm.status, status) == ("proven", "broken"):
        return arm.model_copy(update={"status": status, "decided_on": day})
    return arm

"""Splits the uplift of each candidate with `retrieval` between new items and reordering."""

from collections.abc import Iterable, Iterator

from offab.accumulation.statistics import COUNT
from offab.estimation.evidence import CandidateEvidence
from offab.estimation.inputs import EstimationInputs
from offab.results import RetrievalEffect

_MODEL_ESTIMATORS = ("dr_pooled", "dr_paired")


def iter_retrieval_effects(
    inputs: EstimationInputs, batch: Iterable[CandidateEvidence]
) -> Iterator[RetrievalEffect]:
    """Yield a record for each candidate with `retrieval` that has an estimate."""
    goal = inputs.goal
    is_additive = len(inputs.metric_responses[goal]) == 1 and not inputs.metrics[goal].any
    for evidence in batch:
        candidate = inputs.statistics.candidates[evidence.name] if evidence.has_estimate else None
        if not (candidate and (new_items := candidate.new_items)):
            continue
        sums, estimate = candidate.sums[goal], evidence.goal.estimate
        new_item_uplift = reordering_uplift = None
        if is_additive and estimate.estimator in _MODEL_ESTIMATORS:
            new_item_uplift = new_items.gain / sums.row_count / sums.compute_mean(COUNT).value
            reordering_uplift = estimate.best.value - new_item_uplift
        yield RetrievalEffect(
            candidate=evidence.name,
            new_share=new_items.rows / sums.row_count,
            new_item_uplift=new_item_uplift,
            reordering_uplift=reordering_uplift,
            is_pool_known=new_items.is_pool_known,
        )

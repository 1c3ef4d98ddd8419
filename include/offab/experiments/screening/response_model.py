"""The prediction that the screening estimator subtracts from each response to reduce its variance.

It is a mean, times the position's examination, times the user's level before the test (CUPED). It
knows no items, and its errors cost precision only.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from offab.experiments.screening.allocation import Allocation
from offab.experiments.screening.blocks import ScreeningBlock
from offab.experiments.screening.list_lengths import ListLengths
from offab.experiments.screening.weights import ArmMixture
from offab.metrics.responses import Response
from offab.stats.constants import EXAMINATION_ERROR

_UNDECLARED_EXAMINATION_ERROR = 0.5  # the prior's standard deviation of a factor's logarithm
_MAX_SAMPLED_RESPONSES = 100_000  # for the curve's first estimate; all rows then refine it
_NEWTON_STEPS = 8
_CREDIBILITY_RESPONSES = 3  # a user's earlier rate gets half the weight at this many, expected


@dataclass(frozen=True)
class ResponseModel:
    """One response's prediction."""

    name: str
    is_per_item: bool  # False for a response that a request or a user has once
    mean: float  # for each unit
    mean_square: float
    dispersion: float  # the mean square over the mean absolute value; 1 for clicks
    earlier_mean: float = 0  # before the test; 0 if users' earlier levels aren't used
    slope: float = 0  # of the response in the user's earlier level
    # By position, with a mean of 1 over the rows; None if the rows of arms can't be pooled.
    examination: np.ndarray | None = None
    prior_deviation: np.ndarray | None = None  # log(examination) less the prior's mean, centred
    prior_precision: float = 0

    def compute_user_deviations(self, block: ScreeningBlock) -> np.ndarray:
        """Return, by row, the user's relative deviation from `earlier_mean`, shrunk towards 0."""
        if not self.earlier_mean:
            return np.zeros(len(block.user))
        totals, unit_counts = block.earlier_totals[self.name]
        expected = unit_counts * self.earlier_mean
        prior_total = _CREDIBILITY_RESPONSES * self.dispersion
        return ((totals - expected) / (expected + prior_total))[block.user]

    def compute_shape(self, block: ScreeningBlock) -> np.ndarray:
        """Return each row's prediction, divided by `mean`."""
        shape = block.responses[self.name].unit_shares
        if self.examination is not None:
            shape = self.examination[block.position]
        return shape * self.compute_user_levels(block)

    def compute_user_levels(self, block: ScreeningBlock) -> np.ndarray:
        """Return, by row, the factor of the prediction that depends on the user."""
        return np.maximum(1 + self.slope * self.compute_user_deviations(block), 0.05)


def fit_response_model(
    blocks: Iterable[ScreeningBlock],
    allocation: Allocation,
    lengths: ListLengths,
    response: Response,
    declared_examination: np.ndarray | None,
) -> ResponseModel:
    """Fit the model in two passes over `blocks`."""
    name, position_count = response.name, len(allocation.position_weights)
    moments, earlier = np.zeros(4), np.zeros(2)
    position_totals, minimum = np.zeros(position_count), 0.0
    for block in blocks:
        column = block.responses[name]
        values = column.values * (1 if block.sample_weight is None else block.sample_weight)
        units = column.unit_shares * (1 if block.sample_weight is None else block.sample_weight)
        squares = values @ np.divide(
            column.values, column.unit_shares, out=np.zeros(len(values)), where=units > 0
        )
        moments += units.sum(), values.sum(), np.abs(values).sum(), squares
        position_totals += np.bincount(block.position, values, position_count)
        minimum = min(minimum, values.min())
        if name in block.earlier_totals:
            earlier += block.earlier_totals[name].sum(axis=1)
    unit_count, total, absolute_total, squares = moments
    is_per_item = response.level == "item" and not response.is_indicator
    model = ResponseModel(
        name, is_per_item, total / unit_count, squares / unit_count, squares / (absolute_total or 1)
    )
    if minimum < 0 or not total:
        return model
    model = replace(model, earlier_mean=max(earlier[0], 0) / (earlier[1] or 1))
    slope_terms, samples, sample_size = np.zeros(2), [], 0
    for block in blocks:
        column, mixture = block.responses[name], ArmMixture(block, allocation, lengths)
        deviations = model.compute_user_deviations(block) * mixture.sample_weight
        expected = model.mean * column.unit_shares
        slope_terms += (
            deviations @ (column.values - expected),
            deviations @ (expected * model.compute_user_deviations(block)),
        )
        if is_per_item and sample_size < _MAX_SAMPLED_RESPONSES:
            weights = column.values * mixture.sample_weight * mixture.is_pooled_row
            rows = np.flatnonzero(weights)
            samples.append((mixture.compute_marginals(rows), block.position[rows], weights[rows]))
            sample_size += len(rows)
    model = replace(model, slope=float(np.clip(slope_terms[0] / (slope_terms[1] or 1), 0, 1.5)))
    if not is_per_item:
        return model
    prior, prior_error = declared_examination, EXAMINATION_ERROR
    if prior is None:
        prior = (position_totals + model.dispersion) / (allocation.position_weights + 1)
        prior_error = _UNDECLARED_EXAMINATION_ERROR
    marginals, positions, weights = map(np.concatenate, zip(*samples, strict=True))
    deviation = _fit_log_deviation(
        marginals * prior * lengths.reach,
        positions,
        weights / model.dispersion,
        prior_error**-2,
    )
    examination = prior * np.exp(deviation)
    return replace(
        model,
        examination=examination / (examination @ allocation.position_shares),
        prior_deviation=deviation,
        prior_precision=prior_error**-2,
    )


def compute_information(posterior: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the Fisher information on the log examination factors, from weighted responses."""
    weighted = posterior * weights[:, None]
    return np.diag(weighted.sum(axis=0)) - weighted.T @ posterior


def _fit_log_deviation(
    exposures: np.ndarray, positions: np.ndarray, weights: np.ndarray, prior_precision: float
) -> np.ndarray:
    """Maximize the likelihood of each response's position, given its item and context.

    That likelihood depends on the arms' lists and on the curve, and not on the item's relevance.
    `exposures` has shape (responses, positions), under the prior's curve.
    """
    position_count = exposures.shape[1]
    deviation, observed = np.zeros(position_count), np.bincount(positions, weights, position_count)
    for _ in range(_NEWTON_STEPS):
        posterior = exposures * np.exp(deviation)
        posterior /= posterior.sum(axis=1, keepdims=True)
        score = observed - weights @ posterior - prior_precision * deviation
        hessian = compute_information(posterior, weights) + prior_precision * np.eye(position_count)
        step = np.linalg.solve(hessian, score)
        deviation += step / max(np.abs(step).max(), 1)
    return deviation


def fit_response_models(
    blocks: Iterable[ScreeningBlock],
    allocation: Allocation,
    lengths: ListLengths,
    responses: Mapping[str, Response],
    declared_examination: np.ndarray | None,
) -> dict[str, ResponseModel]:
    """Return the model of each of `responses`. `blocks` is iterated several times."""
    return {
        name: fit_response_model(blocks, allocation, lengths, response, declared_examination)
        for name, response in responses.items()
    }

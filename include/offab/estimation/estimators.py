"""The standard off-policy estimators (docs/estimators.md). No verdict depends on them.

On a row, a and b are the logging policy's and the candidate's probabilities of the logged item at
its position, w = b / a, v is w capped, r is the response, q is the reward model's prediction, and
e = r - q. accumulation/estimator_columns.py defines the columns that the terms name.

To add an estimator, write a function that returns its `Formula`, and list it in ESTIMATORS.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import reduce
from itertools import batched
from operator import add

from offab.stats.clustered import (
    RAW_WEIGHT,
    ClusteredSums,
    Term,
    WeightTransform,
    make_capped_weight,
    make_shrunk_weight,
    make_zeroed_weight,
)
from offab.stats.linearized import LinearizedValue

RESPONSE = Term("r")
_MIN_WEIGHT_VARIANCE = 1e-20


@dataclass(frozen=True)
class EstimatorOptions:
    cap: float = 10
    zero_capping: bool = False  # a weight above the cap becomes 0, not the cap
    stratum_count: int = 0

    @property
    def capped_weight(self) -> WeightTransform:
        """The transform from w to v."""
        return make_zeroed_weight(self.cap) if self.zero_capping else make_capped_weight(self.cap)


class Formula:
    """A function of the means of `terms`, which it receives as positional arguments."""

    def __init__(self, function: Callable[..., LinearizedValue], *terms: Term) -> None:
        self.function, self.terms = function, terms

    def get_terms(self, response: str) -> list[Term]:
        return [term.with_response(response) for term in self.terms]

    def is_computable(self, sums: ClusteredSums, response: str) -> bool:
        return sums.has_terms(self.get_terms(response))

    def __call__(self, sums: ClusteredSums, response: str = "") -> LinearizedValue | None:
        """Return the formula's value; None if it would divide by zero."""
        try:
            return self.function(*map(sums.compute_mean, self.get_terms(response)))
        except ZeroDivisionError:
            return None


def build_importance_sampling(_: EstimatorOptions) -> Formula:
    """IPS: mean(w r). Unbiased, with the highest variance."""
    return Formula(lambda wr: wr, Term("r", RAW_WEIGHT))


def build_capped_importance_sampling(options: EstimatorOptions) -> Formula:
    """CIS: mean(v r). Biased low (Bottou et al., 2013)."""
    return Formula(lambda vr: vr, Term("r", options.capped_weight))


def build_self_normalized(_: EstimatorOptions) -> Formula:
    """SNIPS: sum(w r) / sum(w) (Swaminathan and Joachims, 2015).

    For a deterministic candidate on a uniform log this is `replay`: the mean response on the rows
    where the two agree (Li et al., 2011).
    """
    return Formula(lambda wr, w: wr / w, Term("r", RAW_WEIGHT), Term("1", RAW_WEIGHT))


def build_normalized_capped(options: EstimatorOptions) -> Formula:
    """NCIS: sum(v r) / sum(v) (Gilotte et al., 2018)."""
    weight = options.capped_weight
    return Formula(lambda vr, v: vr / v, Term("r", weight), Term("1", weight))


def build_piecewise_normalized(options: EstimatorOptions) -> Formula:
    """PieceNCIS: each stratum's NCIS, weighted by its share of the rows (Gilotte et al., 2018)."""

    def combine_strata(*means: LinearizedValue) -> LinearizedValue:
        strata = batched(means, 3, strict=True)
        return reduce(add, (share * vr / v for share, vr, v in strata if share.value))

    weight, terms = options.capped_weight, []
    for stratum in range(options.stratum_count or 1):
        indicator = f"in {stratum}"
        terms += [Term(indicator), Term(f"r {indicator}", weight), Term(indicator, weight)]
    return Formula(combine_strata, *terms)


def build_pointwise_normalized(options: EstimatorOptions) -> Formula:
    """PointNCIS: mean(v r / z), where z is the sum over items of a v (Gilotte et al., 2018)."""
    return Formula(lambda vr_by_z: vr_by_z, Term("r/z", options.capped_weight))


def build_baseline_corrected(_: EstimatorOptions) -> Formula:
    """beta-IPS: beta + mean(w (r - beta)) (Gupta et al., 2024).

    beta minimizes the uplift's variance by user.
    """

    def correct(wr: LinearizedValue, w: LinearizedValue, r: LinearizedValue) -> LinearizedValue:
        beta = r.value
        if w.variance > _MIN_WEIGHT_VARIANCE:
            beta = (wr - r).compute_covariance(w) / w.variance
        return wr - (w - 1) * beta

    return Formula(correct, Term("r", RAW_WEIGHT), Term("1", RAW_WEIGHT), RESPONSE)


def build_marginalized(_: EstimatorOptions) -> Formula:
    """MIPS: mean(g r), where g is b / a of the item's whole group (Saito and Joachims, 2022).

    It is unbiased if the items of a group have the same expected response.
    """
    return Formula(lambda gr: gr, Term("g r"))


def build_direct_method(_: EstimatorOptions) -> Formula:
    """DM: mean(dm). Its interval excludes the reward model's error, which is its only bias."""
    return Formula(lambda dm: dm, Term("dm"))


def build_doubly_robust(weight: WeightTransform) -> Formula:
    """DR: mean(dm) + mean(t e), where t is `weight` applied to w (Dudik et al., 2011).

    With t = w, it is unbiased if either the weights or the reward model is correct. Capping,
    switching and shrinkage reduce its variance and add bias.
    """
    return Formula(lambda dm, te: dm + te, Term("dm"), Term("e", weight))


def build_self_normalized_doubly_robust(_: EstimatorOptions) -> Formula:
    """SNDR: mean(dm) + sum(w e) / sum(w)."""
    terms = Term("dm"), Term("e", RAW_WEIGHT), Term("1", RAW_WEIGHT)
    return Formula(lambda dm, we, w: dm + we / w, *terms)


ESTIMATORS: dict[str, Callable[[EstimatorOptions], Formula]] = {
    "is": build_importance_sampling,
    "cis": build_capped_importance_sampling,
    "snips": build_self_normalized,
    "ncis": build_normalized_capped,
    "piece_ncis": build_piecewise_normalized,
    "point_ncis": build_pointwise_normalized,
    "replay": build_self_normalized,
    "beta_ips": build_baseline_corrected,
    "mips": build_marginalized,
    "dm": build_direct_method,
    "dr": lambda _: build_doubly_robust(RAW_WEIGHT),
    "dr_capped": lambda options: build_doubly_robust(make_capped_weight(options.cap)),
    "dr_switch": lambda options: build_doubly_robust(make_zeroed_weight(options.cap)),
    "dr_shrunk": lambda options: build_doubly_robust(make_shrunk_weight(options.cap)),
    "sndr": build_self_normalized_doubly_robust,
}


def list_required_terms(options: EstimatorOptions) -> list[tuple[Term, ...]]:
    """Return the terms to accumulate, as one tuple for each estimator."""
    return [build(options).terms for build in ESTIMATORS.values()]


def select_required_terms(formulas: Iterable[Formula], columns: Collection[str]) -> list[Term]:
    """Return the distinct terms of the formulas that need no column outside `columns`."""
    terms = (
        term
        for formula in formulas
        if all(required.column in columns for required in formula.terms)
        for term in formula.terms
    )
    return list(dict.fromkeys(terms))

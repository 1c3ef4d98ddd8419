"""Converts a change in the responses per request to the uplift of an `any` metric."""

from dataclasses import dataclass, replace

from offab.accumulation.statistics import COUNT, DENOMINATOR, NUMERATOR, RESPONDED, SOLE_RESPONSE
from offab.estimation.bias_bounds import PROBABILITY_TOLERANCE
from offab.stats.clustered import ClusteredSums
from offab.stats.intervals import BiasBound, UpliftEstimate

_MAX_SLATE_LENGTH = 50.0  # the curve has converged by then, and longer ones could overflow


@dataclass(frozen=True)
class AnyResponseCurve:
    """The share of requests with a response, as a function of the responses per request.

    It is exact if a request's rows respond independently at one rate. Fields are the baseline's.
    """

    response_share: float  # of the requests
    responses_per_request: float
    sole_share: float  # of the responses: those that are their request's only one
    slate_length: float  # the mean number of rows per request

    @classmethod
    def from_sums(cls, sums: ClusteredSums) -> AnyResponseCurve:
        """Raises ZeroDivisionError if the baseline has no response."""
        responded_requests, requests, responses, sole_responses, request_share = (
            sums.compute_mean(term).value
            for term in (NUMERATOR, DENOMINATOR, RESPONDED, SOLE_RESPONSE, COUNT)
        )
        return cls(
            min(responded_requests / requests, 1.0),
            responses / requests,
            sole_responses / responses,
            1 / request_share,
        )

    @property
    def _no_response_share(self) -> float:
        return max(1 - self.response_share, PROBABILITY_TOLERANCE)

    @property
    def slope(self) -> float:
        """The probability that no other row of a row's request has a response.

        It is the lesser of that for a row with a response and that for a row without. The second is
        the lesser if responses compete, since another row then takes a response that one loses.
        """
        row_rate = self.responses_per_request / self.slate_length
        return min(
            self.sole_share, self._no_response_share / max(1 - row_rate, PROBABILITY_TOLERANCE)
        )

    def compute_uplift(self, change: float, slope: float | None = None) -> float:
        """Return the uplift for a `change` in responses per request. It is non-decreasing."""
        length = min(max(self.slate_length, 1.0), _MAX_SLATE_LENGTH)
        linear_uplift = change * (self.slope if slope is None else slope)
        factor = min(max(1 - linear_uplift / self._no_response_share / length, 0.0), 1e6)
        # A request that loses its last response has lost at least one.
        max_loss = min(max(-change, 0.0), self.response_share)
        return max(self._no_response_share * (1 - factor**length), -max_loss)

    def convert_estimate(self, change: UpliftEstimate) -> UpliftEstimate:
        """Return the uplift, with the image of `change`'s interval under any plausible slope.

        The delta method would give no width where the curve is flat. So the errors are scaled by
        the smaller of the two secants, and a bound extends the interval to its ends.
        """
        value = self.compute_uplift(change.value)
        if not (change.has_interval and change.low < change.value < change.high):
            return replace(change, value=value)
        ends = change.low, change.high
        secant = min((self.compute_uplift(end) - value) / (end - change.value) for end in ends)
        scaled = replace(change.scale(secant), value=value)
        slopes = self.slope, self.sole_share
        images = [self.compute_uplift(end, slope) for end in ends for slope in slopes]
        endpoints = min(images) - scaled.low, max(images) - scaled.high
        bound = BiasBound.from_endpoints("saturation", *endpoints, is_worst_case=True)
        return replace(scaled, bounds=(*scaled.bounds, bound))

"""Sample sizes for 80% power at the two-sided 5% level."""

import math

# The minimum detectable effect in standard errors: z(0.975) + z(0.8).
MDE_STANDARD_ERRORS = 1.959964 + 0.841621
_MAX_ADDITIONAL_DAYS = 365


def compute_additional_days(effect: float, standard_error: float, day_count: float) -> int | None:
    """Return the further days of log needed to detect `effect`; None if over a year, or if it is 0.

    `standard_error` is the one obtained from `day_count` days.
    """
    if not effect:
        return None
    additional_days = day_count * ((MDE_STANDARD_ERRORS * standard_error / effect) ** 2 - 1)
    return max(1, math.ceil(additional_days)) if additional_days <= _MAX_ADDITIONAL_DAYS else None

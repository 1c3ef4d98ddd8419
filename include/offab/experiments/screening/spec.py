"""`ScreeningSpec`: a screening test as one run sees it."""

from offab.config.policies import Policy
from offab.results import Record
from offab.results.screening import ScreeningTest


class ScreeningSpec(Record):
    """A screening test of the run's batch that is running, or whose results still apply."""

    test: ScreeningTest
    policies: dict[str, Policy]  # by arm, for those that can be loaded at their tested version
    errors: dict[str, str]  # by arm, for the others: the cause

"""The choice of a test's control: an arm that is named, or the only one that it can be."""

from collections.abc import Collection

from offab.config.online import OnlineSettings
from offab.errors import InputError
from offab.experiments.arms import OnlineTestSpec

DEFAULT_CONTROL = "control"
_MAX_LISTED_ARMS = 8


class UnknownControlError(InputError):
    """The log has no arm that is certainly the control."""


def select_control(
    test: OnlineTestSpec, other_arms: Collection[str], settings: OnlineSettings
) -> str:
    """Return `online.control`, DEFAULT_CONTROL, `production.baseline` or the only other arm.

    Args:
        other_arms: The arms that served users at the same time as `test`, and belong to no test.
            An empty string stands for the rows with no arm.

    Raises:
        UnknownControlError: The named control has no rows, or several arms could be the control.
    """
    # Users with no assignment were never exposed to the test, so they differ from the arm's.
    arms = sorted(arm for arm in other_arms if arm or not settings.assignments)
    listed_arms = ", ".join(f"'{arm}'" if arm else "no arm ('')" for arm in arms[:_MAX_LISTED_ARMS])
    other_arms_text = (
        f"The other users have {listed_arms}." if arms else "No other users have an arm."
    )
    if settings.control is not None:
        if settings.control in arms:
            return settings.control
        raise UnknownControlError(
            f"online.control is '{settings.control}', which served no user on the days of "
            f"'{test.arm}'. {other_arms_text}"
        )
    for arm in (DEFAULT_CONTROL, test.baseline_arm):
        if arm and arm in arms:
            return arm
    if len(arms) == 1:
        return arms[0]
    raise UnknownControlError(
        f"No arm is named '{DEFAULT_CONTROL}' on the days of '{test.arm}'. {other_arms_text}"
    )

"""The text about screening tests that the command, the report and the Queue page share."""

from offab.report.numbers import UNKNOWN, UpliftScale
from offab.results.screening import BUCKET_COUNT, ArmProgress, ScreeningArm, ScreeningTest


def list_arms(test: ScreeningTest) -> list[tuple[ScreeningArm, ArmProgress]]:
    """Return each arm with its progress, which is empty before the first analysis."""
    progress = test.progress.arms if test.progress else map(ArmProgress.from_arm, test.arms)
    return list(zip(test.arms, progress, strict=True))


def format_buckets(arm: ScreeningArm) -> str:
    """Return the arm's first and last bucket."""
    return f"{arm.buckets[0]} to {arm.buckets[1] - 1}"


def format_goal_effect(arm: ArmProgress) -> str:
    """Return the uplift on the goal, with the interval that allows for daily analyses."""
    if not arm.effects:
        return UNKNOWN
    effect = arm.effects[0]
    scale = UpliftScale(effect.baseline)
    return f"{scale.format_uplift(effect.uplift)} ({scale.format_interval(effect)})"


def format_state(test: ScreeningTest) -> str:
    """Return a sentence with the test's batch, state and days."""
    if test.state == "preview":
        return f"This is a plan for batch '{test.batch}'. Nothing is stored."
    name = f"Screening test {test.number}, of batch '{test.batch}',"
    if test.state == "running":
        return f"{name} is running, and counts the rows from {test.first_day}."
    return f"{name} {'was stopped' if test.state == 'stopped' else 'finished'} on {test.last_day}."


def format_serving_instructions(test: ScreeningTest) -> str:
    return (
        "Split users by any stable hash of their id, serve each arm's share with its candidate, "
        "and log the arm's name. Production serves the rest. The buckets are the first 7 bytes of "
        f"the SHA-256 of '{test.salt}:USER_ID', as a big-endian number, modulo {BUCKET_COUNT}."
    )

"""The reasons that estimation attaches to a candidate or a run, other than statistical checks."""

from offab.results import Reason

# Assumptions, which prevent a promotion.

UNKNOWN_PRODUCTION = Reason(
    code="unknown_production",
    message="The log holds only what was shown, and not how production chose it. The estimates "
    "assume that the reward model is about right on the items that production didn't show, and "
    "that production knew nothing important that the candidates' scores don't reflect. So they "
    "rank the candidates, and prove nothing.",
    remedy="Logging production's scores would make the estimates better. For a proof, production "
    "must also explore a little.",
)
DETERMINISTIC_PRODUCTION = Reason(
    code="deterministic_production",
    message="Production always shows its top items, so the log holds no response to any others. "
    "The estimates assume that the reward model is about right on those. So they rank the "
    "candidates, and prove nothing.",
    remedy="For a proof, let production explore a little; `offab explore` says what that costs.",
)
ARMS_NOT_RANDOM = Reason(
    code="arms_not_random",
    message="The importance weights assume that production's arms were assigned at random, and the "
    "whole log contradicts that. So the estimates rank the candidates, and prove nothing.",
    remedy="Increase reward_model.sample_rows, so that the difference is found before the weights "
    "are computed, and is corrected.",
)
TRAINING_UNDECLARED = Reason(
    code="training_undeclared",
    message="It has no trained_until. The estimate assumes that it wasn't trained on the rows that "
    "it is evaluated on; a model that was looks better than it is.",
    remedy="Set trained_until to the last day of its training data, or to `earlier` if all of "
    "that is older than the rows that it is evaluated on.",
)

# Failed checks, which make a candidate unreliable.

TRAINED_ON_WINDOW = Reason(
    code="trained_on_window",
    message="No row of the window is later than its trained_until, so it can't be evaluated.",
    remedy="Wait for a day after its trained_until, or train it on earlier days.",
)
LEAKS_RESPONSES = Reason(
    code="leaks_responses",
    message="Its scores depend on this log's own responses. They separate the items that users "
    "responded to from the other shown items, as no model could without having seen them.",
    remedy="Train it, and compute its features, only on data from before the window. "
    "If it was trained on part of the window, give that day as trained_until.",
)


def explain_zero_denominator(metric: str) -> Reason:
    return Reason(
        code="few_responses",
        message=f"The denominator of '{metric}' is 0 on this log, so it has no value.",
        remedy="Increase log.window_days, or check the metric's columns.",
    )


# Notes on a candidate and notices on a run, which don't affect a verdict.


def explain_short_lists(empty_share: float) -> Reason:
    message = f"Its lists are short, and leave {empty_share:.1%} of the logged positions empty."
    return Reason(code="short_lists", message=message)


def explain_fallback(row_share: float) -> Reason:
    message = f"It lacks the contexts of {row_share:.1%} of the rows, and used its fallback there."
    return Reason(code="used_fallback", message=message)


def explain_competition(lost_share: float) -> Reason:
    return Reason(
        code="responses_compete",
        message=f"Responses in one list compete: about {lost_share:.0%} of an extra one is lost at "
        "lower positions. The gate corrects for that approximately, and the other estimators "
        "don't.",
        remedy="To evaluate the order of short lists, set estimators.weights to cascade.",
    )


def explain_cached_lists(users_per_draw: float) -> Reason:
    message = (
        f"Production's lists look cached: about {users_per_draw:.0f} users get each one that it "
        "draws. They count as one draw, so the intervals are wider."
    )
    return Reason(code="cached_lists", message=message)

"""Descriptions of the verdicts, estimators and bias names in a result."""

VERDICTS = {
    "promote": "It is proven to beat production, keeps the guardrails and is among the top.",
    "review": "It is among the top, but the log alone can't prove its gain. A person decides.",
    "hold": "It isn't shown to be better, or other candidates took the places.",
    "reject": "It is worse than production, or it breaks a guardrail.",
    "unreliable": "This log can't answer for this candidate.",
}

ESTIMATORS = {
    "is": "importance sampling, or inverse propensity scoring",
    "cis": "capped importance sampling",
    "snips": "self-normalised inverse propensity scoring",
    "ncis": "normalised capped importance sampling",
    "piece_ncis": "NCIS, normalised within groups of rows",
    "point_ncis": "NCIS, normalised for each context",
    "beta_ips": "inverse propensity scoring with a control variate",
    "mips": "marginalised inverse propensity scoring, over groups of items",
    "replay": "the replay method, for a log that is uniformly random",
    "dm": "the direct method, which uses the reward model alone",
    "dr": "doubly robust",
    "dr_capped": "doubly robust, with capped weights",
    "dr_switch": "doubly robust, with the reward model alone where weights are large",
    "dr_shrunk": "doubly robust, with shrunken weights",
    "sndr": "self-normalised doubly robust",
    "dr_pooled": "doubly robust, with weights pooled over positions",
    "dr_paired": "doubly robust, with weights for each position",
    "is_paired": "inverse propensity scoring of the difference from the baseline",
    "is_lists": "inverse propensity scoring, with one weight for each whole list",
    "exact": "computed from the lists themselves",
    "screening": "measured by a screening test, from the rows of all its arms",
    "dr_tuned": "doubly robust, with a tuned cap",
    "dm_paired": "the reward model's prediction for the candidate, less that for production",
}
# The gate chooses one of these for each metric.
GATE_ESTIMATORS = ("exact", "is_lists", "dr_pooled", "dr_paired", "is_paired")

_BIASES = {
    "reward model": "The reward model's error",
    "unseen items": "Items that production never shows",
    "too rare to check": "Items that production shows too rarely to check",
    "position bias": "Error in the estimated position bias",
    "competing responses": "Items in a list competing for one response",
    "shared draws": "Noise in the simulated propensities",
    "saturation": "Responses that don't change whether a request has any",
    "cached lists": "Users who were served the same lists",
}

# By reason code, for a rejection whose first reason has no remedy.
DEFAULT_REJECTION_REMEDIES = {
    "breaks_guardrail": "Don't test it as it is. Change the model so that it protects this "
    "metric, or raise the guardrail's `margin` in offab.yaml if the loss is acceptable.",
    "worse_than_production": "Don't test it as it is. If you expected a gain, check that its "
    "scores aren't reversed and that its ids match the log's. Otherwise retrain it, or remove it "
    "from the batch.",
}


def describe_estimator(name: str) -> str:
    return f"{name} ({ESTIMATORS[name]})" if name in ESTIMATORS else name


def describe_bias(name: str) -> str:
    return _BIASES.get(name, name.capitalize())

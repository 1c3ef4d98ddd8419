"""The tuned constants that affect a verdict. docs/method.md gives the reason for each.

They were chosen on simulated logs, with seeds below 2,200. Each has one meaning, so constants with
equal values can be changed independently.
"""

import math

# Assumed errors, each as one relative standard deviation.

# Of the reward model, on the predicted value that no logged row checks, if many distinct policies
# supply its features. With m of them, its square is multiplied by 1 + FEW_POLICIES / m. Models
# trained on real interactions showed 6.5% with 12 candidates, and 10.5% with one.
MODEL_ERROR = 0.06
FEW_POLICIES = 3.0
# Of the position-based model, on the exposure that a candidate moves and the log can check.
# Similar items compete within a slate, and top positions get responses whatever they hold.
INTERACTION_ERROR = 0.09
# Of an assumed rank slope (reward/position_bias.py), besides the whole of its hidden part.
RANK_SLOPE_ERROR = 0.04
# Of the rank slope in the prior that a randomized log updates.
RANDOMIZED_SLOPE_ERROR = 0.07
# Of a single item's own effect, which its features don't predict.
ITEM_ERROR = 0.25
# Of the difference that the reward model predicts between unchecked items and the log's mean.
EXTRAPOLATION_ERROR = 0.2
# From fitting on a finite sample: FITTING_ERROR / sqrt(number of responses in the sample).
FITTING_ERROR = 3.0
# Of a position's examination factor, apart from the rank slope.
EXAMINATION_ERROR = 0.05
# Of the conversion from extra responses to the uplift of an `any` metric.
ANY_METRIC_ERROR = 0.1
# The standard errors by which the two caps must disagree before they raise the model's error.
MODEL_ERROR_THRESHOLD = 3.0

# Priors.

# How much worse than predicted the unlogged items may be, if production's scores aren't known.
HIDDEN_SIGNAL_EFFECT = 0.35
# The part of the rank slope that one policy's scores don't explain. With m policies it is divided
# by m**HIDDEN_SLOPE_DECAY.
HIDDEN_RANK_SLOPE = 0.2
HIDDEN_SLOPE_DECAY = 0.75
# Items that the logging policy doesn't score rank this many times lower than its last scored one.
UNSCORED_RANK_FACTOR = 3.0
# The Fisher information on the examination curve's exponent, from which it counts as measured.
MIN_MEASURED_INFORMATION = 4.0
# The relative change in a response for one standard deviation of a reward model feature.
FEATURE_EFFECT = 0.2
# The number of items that ITEM_ERROR counts as, beside the log's, in the item effects' variance.
ITEM_PRIOR_COUNT = 5.0
# The share of an extra response that may be lost at lower positions without evidence in the log.
HIDDEN_COMPETITION = 0.5
# The change in a response's logarithm from one of REPEAT_KNOTS to the next.
REPEAT_STEP_EFFECT = 0.5
# That logarithm is linear in the repeat count between these counts, and constant beyond the last.
REPEAT_KNOTS = (0, 1, 2, 4, 8, 16, 32, 64)

# A candidate's scores feed no shared reward model if they put over MAX_SEPARATED_SHARE of the
# unlogged items below this quantile of the logged ones.
SEPARATION_QUANTILE = 0.01
MAX_SEPARATED_SHARE = 0.9
# Nor if their mean, on the normal scale, jumps by this between two of production's ranks.
MAX_RANK_STEP = 0.7

# Calibration from online results.

# The share of the assumed error's variance that all of a project's candidates have in common.
SHARED_ERROR_SHARE = 0.5
# The degrees of freedom of the prior on the error's size: the number of tests that it is worth.
CALIBRATION_PRIOR_TESTS = 4
# The least deviation, in all, of a test's relative uplift from that of an earlier window.
CALIBRATION_NOISE_FLOOR = 0.02
# A test's error is clipped at this many of its prior standard deviations.
MAX_CALIBRATION_ERROR = 4.0
MAX_CALIBRATION_TESTS = 20  # the latest ones

# Arms whose assignment the test has too little power to check.

# An arm's contrast with the baseline arm is too imprecise if its 95% half-width is above this.
MAX_ARM_MARGIN = 0.2
# The prior deviation of the logarithm of the response level of an arm that has no contrast.
UNTESTED_ARM_EFFECT = 0.25

# Caps on importance weights.

# The proof's cap is the log's number of responses divided by this.
RESPONSES_PER_WEIGHT = 20
MIN_RANKING_CAP = 3.0
MIN_PROOF_CAP = 20
# The cap in the tests of pooling and of the mean weight.
DIAGNOSTIC_CAP = 10.0

# Tests of the log. Each requires an effect that is both significant and above a tolerance.

# The significance level of each test. A run makes a few hundred tests.
DIAGNOSTIC_ALPHA = 1e-4
# The family-wise level of the pooling test. It is higher, as a false positive costs only precision.
POOLING_ALPHA = 0.01
# Of the one-sided test that a declared examination curve falls faster than the responses do.
CURVE_ALPHA = 0.05
# The difference between pooled and per-position estimates, relative to the mean response.
POOLING_TOLERANCE = 0.005
# The relative error of the logging policy's temperature.
TEMPERATURE_TOLERANCE = 0.04
# The difference between the mean importance weight and its expectation.
MEAN_WEIGHT_TOLERANCE = 0.04
# The root mean square relative difference between items' observed and expected impressions.
ITEM_SHARE_TOLERANCE = 0.1
# The mean sum of the logging policy's probabilities at a position.
MIN_PROBABILITY_SUM = 0.96
# The share of rows to which the logging policy gives probability 0.
MAX_IMPOSSIBLE_ROW_SHARE = 0.1
# A smaller measured share of responses lost to competition counts as 0.
MIN_COMPETITION_SHARE = 0.04
# The family-wise level of the test for an effect of repeats.
REPEAT_ALPHA = 0.001
# A repeat curve whose logarithm has a smaller standard deviation over the rows counts as constant.
MIN_REPEAT_EFFECT = 0.01
# The family-wise level of the test of the arms' assignment. A false positive costs only a proof.
ARM_ALPHA = 0.01
# The relative difference between two arms' responses to the same items.
ARM_TOLERANCE = 0.02

# A `logged` production counts as epsilon-greedy if every propensity is above 0.5 or below this,
MAX_EXPLORATION_PROPENSITY = 0.1
# and if the mean importance weight of its greedy policy is within this of 1.
GREEDY_WEIGHT_TOLERANCE = 0.04

# Sample sizes below which a normal interval is invalid.

MIN_USERS = 10
MIN_EFFECTIVE_USERS = math.sqrt(10)
MIN_RESPONSES = 30
MIN_EFFECTIVE_ROWS = 30 * math.sqrt(10)

# The share of a candidate's probability on items outside the logging policy's support.

MIN_UNSEEN_SHARE = 0.005  # a smaller share isn't reported
MAX_UNSEEN_SHARE = 0.96  # from this share the candidate is unreliable

# The gate.

# A review needs this probability of beating the baseline.
MIN_PROBABILITY_BETTER = 0.55
# A review needs this expected gain, relative to the baseline.
MIN_RELATIVE_GAIN = 0.005
# The highest accepted probability of breaking a guardrail. It is half of the risk accepted on the
# goal, because a broken guardrail costs more than a missed gain.
MAX_GUARDRAIL_RISK = 0.225
# Two candidates are near duplicates if 2 cov / (var + var) of their per-user gains exceeds this.
DUPLICATE_SIMILARITY = 0.95

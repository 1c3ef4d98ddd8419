"""The exact propensities of the policies in `shop`, by enumeration of all lists."""

import itertools

import numpy as np

from tests.pipeline.shop import BETTER, ITEMS, LOG, POSITIONS, PRODUCTION, USERS

LISTS = np.array(list(itertools.permutations(range(ITEMS), POSITIONS)))


def compute_step_probabilities(model, users, lists):
    """Return the Plackett-Luce probability of each item of `lists`, given the items above it."""
    weights = np.exp(model.scores.astype(float))[users]
    shown = np.take_along_axis(weights, lists, 1)
    return shown / (weights.sum(axis=1, keepdims=True) - shown.cumsum(axis=1) + shown)


def compute_marginals(model):
    """Return the propensities, with shape (users, items, positions)."""
    marginals = np.zeros((USERS, ITEMS, POSITIONS))
    for user in range(USERS):
        steps = compute_step_probabilities(model, np.full(len(LISTS), user), LISTS)
        np.add.at(marginals[user], (LISTS, np.arange(POSITIONS)), steps.prod(axis=1)[:, None])
    return marginals


def make_logged_policy(column):
    return {"kind": "logged", "column": column}


# As in docs/estimators.md, a is the logging policy's propensity and b is the candidate's.
A, B = compute_marginals(PRODUCTION), compute_marginals(BETTER)
ROW_INDICES = LOG.user_id.to_numpy(), LOG.item_id.to_numpy(), LOG.position.to_numpy() - 1
LOG_WITH_PROPENSITIES = LOG.assign(a=A[ROW_INDICES], b=B[ROW_INDICES])

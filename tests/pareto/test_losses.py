from math import cosh, exp, inf, log

import numpy as np
import pytest
import torch

from offab.pareto.batches import BatchSampler
from offab.pareto.losses import LOSSES, SampledLogits, compute_click_loss, scalarize_losses
from offab.pareto.settings import Training


def test_each_loss_equals_its_formula():
    sampled_logits = SampledLogits(
        positive=torch.tensor([1.0]),
        negatives=torch.tensor([[2.0, 1.0]]),
        correction=torch.tensor([[log(3), -inf]]),
        is_ordered=torch.tensor([0.0]),
    )
    assert {name: loss(sampled_logits).item() for name, loss in LOSSES.items()} == pytest.approx(
        {
            "click": log(exp(1) + 3 * exp(2)) - 1,
            "order": log(1 + exp(1)),
            "uniform": log(2 * exp(1) + exp(2)) - 2,
        }
    )


def test_the_regulariser_is_zero_for_equal_shares_and_grows_with_their_difference():
    losses, preferences = torch.tensor([[3.0, 1.0]] * 2), torch.tensor([[0.25, 0.75], [0.5, 0.5]])
    # Of two shares that differ by d, the divergence is log cosh(d / 2).
    expected = [1.5, 2 + 4 * log(cosh((0.75 - 0.25) / 2))]
    assert scalarize_losses(losses, preferences, 4).tolist() == pytest.approx(expected, abs=1e-6)


def test_the_sampled_softmax_estimates_the_full_one(small_sessions):
    batches = BatchSampler(small_sessions, Training(negatives=20_000))
    batch, logits = batches[0], torch.tensor(np.log(batches.click_counts))
    correction = np.where(batch.negatives == 7, -inf, -np.log(batch.expected_counts))
    sampled_logits = SampledLogits(
        logits[7:8], logits[batch.negatives][None], torch.tensor(correction), None
    )
    assert compute_click_loss(sampled_logits).item() == pytest.approx(
        -logits.log_softmax(0)[7].item(), abs=0.02
    )

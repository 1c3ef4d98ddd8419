"""The training objective of Wilm and Normann (RecSys 2025, arXiv 2507.09566)."""

from collections.abc import Callable
from dataclasses import dataclass
from math import log

import torch
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class SampledLogits:
    """The logits of each next click and of the sampled negatives, with one row for each click."""

    positive: Tensor  # the clicked item's logit
    negatives: Tensor  # (click, sample): half uniform samples, then half by popularity
    # The logQ correction, added to a negative's logit: minus the log of its item's expected sample
    # count, or -inf where the sample is the clicked item.
    correction: Tensor
    is_ordered: Tensor


def compute_click_loss(sampled_logits: SampledLogits) -> Tensor:
    """Sampled softmax: an estimate of the cross-entropy over the whole catalogue."""
    logits = torch.cat(
        [sampled_logits.positive[:, None], sampled_logits.negatives + sampled_logits.correction],
        dim=1,
    )
    return -functional.log_softmax(logits, dim=1)[:, 0]


def compute_order_loss(sampled_logits: SampledLogits) -> Tensor:
    """Binary cross-entropy of the clicked item's logit against whether it is ordered later."""
    return functional.binary_cross_entropy_with_logits(
        sampled_logits.positive, sampled_logits.is_ordered, reduction="none"
    )


def compute_uniform_loss(sampled_logits: SampledLogits) -> Tensor:
    """Cross-entropy against a uniform distribution over the items that were sampled uniformly.

    The clicked and the popular items compete in the softmax too. If they were also targets, the
    loss would flatten the scores and barely change their order.
    """
    logits = torch.cat([sampled_logits.positive[:, None], sampled_logits.negatives], dim=1)
    return -functional.log_softmax(logits, dim=1)[
        :, 1 : 1 + sampled_logits.negatives.shape[1] // 2
    ].mean(1)


LOSSES: dict[str, Callable[[SampledLogits], Tensor]] = {
    "click": compute_click_loss,
    "order": compute_order_loss,
    "uniform": compute_uniform_loss,
}


def scalarize_losses(losses: Tensor, preferences: Tensor, regularisation: float) -> Tensor:
    """sum_k p_k L_k + lambda KL(uniform || softmax(p_k L_k / sum_j p_j L_j)), for each row."""
    weighted = preferences * losses
    total = weighted.sum(dim=1)
    shares = weighted / total[:, None].clamp(min=1e-12)
    divergence = -functional.log_softmax(shares, dim=1).mean(dim=1) - log(losses.shape[1])
    return total + regularisation * divergence

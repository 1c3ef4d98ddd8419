"""Training batches: windows of sessions, preference vectors and sampled negatives."""

from dataclasses import dataclass

import numpy as np

from offab.pareto.settings import Training
from offab.sessions.clicks import Sessions


@dataclass(frozen=True)
class Batch:
    """One training step's inputs. A window is a run of consecutive clicks in one session."""

    items: np.ndarray  # (window, click); a short window is padded with its last click
    is_ordered: np.ndarray
    is_valid: np.ndarray  # (window, next click); False for padding
    preferences: np.ndarray  # window i uses vector i % len(preferences)
    negatives: np.ndarray  # shared by all windows
    expected_counts: np.ndarray  # the expected number of samples of each negative's item


class BatchSampler:
    """A batch depends only on the seed and the step, so resumed training is reproducible."""

    def __init__(self, sessions: Sessions, settings: Training) -> None:
        self._settings = settings
        counts = sessions.click_counts
        # Items with no clicks are excluded from the model.
        self.catalogue = sessions.catalogue.filter(counts > 0)
        self.click_counts = counts[counts > 0]
        self._items = (np.cumsum(counts > 0, dtype=np.int32) - 1)[sessions.items]
        self._is_ordered = sessions.is_ordered
        self._starts, self._sizes = _split_into_windows(sessions, settings.context)
        # A batch has windows of similar size, to minimize padding.
        batch_indices = (np.cumsum(np.sort(self._sizes)) - 1) // settings.batch_clicks
        self._edges = np.append(np.unique(batch_indices, return_index=True)[1], len(batch_indices))
        self.steps_per_epoch = len(self._edges) - 1
        self._epoch = -1

    def __getitem__(self, step: int) -> Batch:
        epoch, epoch_step = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            self._shuffle(epoch)
        batch_index = self._batch_order[epoch_step]
        windows = self._by_size[self._edges[batch_index] : self._edges[batch_index + 1]]
        sizes = self._sizes[windows, None]
        offsets = np.arange(sizes.max() + 1)
        clicks = self._starts[windows, None] + np.minimum(offsets, sizes)
        rng = np.random.default_rng([self._settings.seed, 1, step])
        negatives, expected_counts = self._draw_negatives(rng)
        return Batch(
            items=self._items[clicks],
            is_ordered=self._is_ordered[clicks],
            is_valid=offsets[1:] <= sizes,
            preferences=self._draw_preferences(len(windows), rng),
            negatives=negatives,
            expected_counts=expected_counts,
        )

    def _shuffle(self, epoch: int) -> None:
        rng = np.random.default_rng([self._settings.seed, 0, epoch])
        self._by_size = np.argsort(self._sizes + rng.random(len(self._sizes)))
        self._batch_order = rng.permutation(self.steps_per_epoch)
        self._epoch = epoch

    def _draw_preferences(self, window_count: int, rng: np.random.Generator) -> np.ndarray:
        settings = self._settings
        if settings.preference:
            return np.array([settings.preference])
        beta = np.full(len(settings.objectives), settings.concentration)
        return rng.dirichlet(beta, min(settings.preferences_per_step, window_count))

    def _draw_negatives(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Sample half uniformly, for coverage, and half by popularity, for hard negatives."""
        half = self._settings.negatives // 2
        item_count = len(self.catalogue)
        click_count = len(self._items)
        popular = self._items[rng.integers(click_count, size=half)]
        negatives = np.append(rng.integers(item_count, size=half), popular)
        return negatives, half * (1 / item_count + self.click_counts[negatives] / click_count)


def _split_into_windows(sessions: Sessions, context: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each window's first click and number of targets. Each target is in one window."""
    counts = -((1 - sessions.lengths) // context)
    session = np.repeat(np.arange(len(sessions)), counts)
    skipped = (np.arange(len(session)) - (np.cumsum(counts) - counts)[session]) * context
    sizes = np.minimum(sessions.lengths[session] - 1 - skipped, context)
    return sessions.starts[session] + skipped, sizes

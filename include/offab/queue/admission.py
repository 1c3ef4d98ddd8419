"""Capacity and eviction. An entry is evicted only for a significantly better or an approved one."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from statistics import NormalDist

from offab.queue.records import WAITING, Entry, EntryKey, State, get_entry_key, get_sort_key
from offab.results import RunResult, Uplift


def sort_by_priority(entries: Iterable[Entry]) -> list[Entry]:
    """Return the manually approved entries first, and then the others, each best first."""
    return sorted(entries, key=lambda entry: (entry.approved_by is None, get_sort_key(entry)))


def apply_capacity(
    stored: Mapping[EntryKey, Entry],
    proposed: Mapping[EntryKey, Entry],
    result: RunResult,
    capacity: int,
) -> dict[EntryKey, Entry]:
    """Return `proposed` with the entries that exceed the capacity rejected or evicted.

    Args:
        stored: The entries before the run.
        proposed: The output of `apply_verdicts` for the run.
        capacity: The maximum number of queued entries.
    """
    admission = _Admission(stored, dict(proposed), result)
    queued = [entry for entry in proposed.values() if entry.state == "queued"]
    incumbents = sort_by_priority(
        entry for entry in queued if admission.get_stored_state(entry) == "queued"
    )
    for entry in incumbents[capacity:]:  # the capacity was lowered
        admission.reject(entry, capacity)
    challengers = [entry for entry in queued if entry not in incumbents]
    admission.admit(challengers, incumbents[:capacity], capacity)

    # A batch's reviews and queued entries share one limit, which bounds the pending reviews.
    waiting = [
        entry
        for entry in admission.entries.values()
        if entry.state in WAITING and admission.is_in_run(entry)
    ]
    new_reviews = [
        entry
        for entry in waiting
        if entry.state == "review" and admission.get_stored_state(entry) not in WAITING
    ]
    incumbents = [entry for entry in waiting if entry not in new_reviews]
    admission.admit(new_reviews, incumbents, max(capacity, result.top))
    return admission.entries


def evict_entry(incumbent: Entry, challenger: Entry) -> Entry:
    """Return `incumbent` withdrawn, to free a slot for `challenger`."""
    cause = "was approved manually" if challenger.approved_by else "is significantly better"
    reason = f"The queue is full: it was evicted for '{challenger.candidate}', which {cause}."
    return incumbent.with_state("withdrawn", "evicted", reason)


@dataclass(frozen=True)
class _Admission:
    """One run's admission decisions. `admit` and `reject` update `entries` in place."""

    stored: Mapping[EntryKey, Entry]
    entries: dict[EntryKey, Entry]
    result: RunResult

    def admit(self, challengers: list[Entry], incumbents: list[Entry], slot_count: int) -> None:
        # A new version of a queued candidate goes first, to take the slot of its old version.
        queued_names = {
            entry.candidate for entry in self.stored.values() if entry.state == "queued"
        }
        for challenger in sorted(
            sort_by_priority(challengers), key=lambda entry: entry.candidate not in queued_names
        ):
            duplicates = [entry for entry in incumbents if self._is_duplicate(entry, challenger)]
            if duplicates or len(incumbents) >= slot_count:
                lowest_first = reversed(sort_by_priority(duplicates or incumbents))
                evicted = next(
                    (entry for entry in lowest_first if self._can_evict(entry, challenger)), None
                )
                if evicted is None:
                    self.reject(challenger, slot_count)
                    continue
                incumbents.remove(evicted)
                # A review evicts a queued entry only when it is approved.
                if evicted.state == challenger.state:
                    self.entries[get_entry_key(evicted)] = evict_entry(evicted, challenger)
            incumbents.append(challenger)

    def reject(self, entry: Entry, slot_count: int) -> None:
        key = get_entry_key(entry)
        if self.get_stored_state(entry) == "review":
            self.entries[key] = self.stored[key].replace(latest=entry.latest)
            return
        reason = (
            f"No slot is available (capacity {slot_count}): it isn't significantly better than "
            "any entry that it could replace. A later run admits it if it is, or if a slot is free."
        )
        self.entries[key] = entry.with_state("withdrawn", "no_capacity", reason)

    def get_stored_state(self, entry: Entry) -> State | None:
        stored_entry = self.stored.get(get_entry_key(entry))
        return stored_entry.state if stored_entry else None

    def is_in_run(self, entry: Entry) -> bool:
        return (entry.latest.run_id, entry.latest.batch) == (self.result.run_id, self.result.batch)

    def _is_duplicate(self, incumbent: Entry, challenger: Entry) -> bool:
        return self.is_in_run(incumbent) and incumbent.latest.duplicate_of == challenger.candidate

    def _can_evict(self, incumbent: Entry, challenger: Entry) -> bool:
        if incumbent.approved_by:
            return False
        if challenger.approved_by or incumbent.latest.goal != challenger.latest.goal:
            return True
        return (
            challenger.latest.ranking_score > incumbent.latest.ranking_score
            and self._compute_advantage_lower_bound(challenger, incumbent) > 0
        )

    def _compute_advantage_lower_bound(self, challenger: Entry, incumbent: Entry) -> float:
        """Return a lower confidence bound of the challenger's improvement over the incumbent.

        The challenger was selected as one of the best of its batch, so the 95% interval of the
        difference is widened for the number of candidates (Bonferroni).
        """
        names = challenger.candidate, incumbent.candidate
        paired_names = self.result.pairs.candidates if self.result.pairs else []
        if self.is_in_run(incumbent) and all(name in paired_names for name in names):
            comparison = self.result.compare(*names)
            difference, margin = comparison.uplift or 0, get_half_width(comparison)
        else:
            difference = (challenger.latest.uplift or 0) - (incumbent.latest.uplift or 0)
            margin = math.hypot(get_half_width(challenger.latest), get_half_width(incumbent.latest))
        quantile, candidate_count = NormalDist().inv_cdf, max(len(self.result.decisions), 2)
        corrected_margin = margin * quantile(1 - 0.05 / candidate_count) / quantile(0.975)
        return challenger.latest.sign * difference - corrected_margin


def get_half_width(estimate: Uplift) -> float:
    """Return half the width of the interval, or 0 if there is none."""
    return ((estimate.uplift_high or 0) - (estimate.uplift_low or 0)) / 2

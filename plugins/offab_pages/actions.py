"""The queue's actions, from a JSON body or a form."""

import datetime as dt
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import AwareDatetime, BaseModel, ConfigDict, model_validator

from offab.config.base import reject_unknown_keys, validate_settings
from offab.queue import Entry, Queue
from offab.queue.result_parsing import UpliftInput
from offab_pages.host import Host

Action = Literal["amend", "approve", "claim", "record", "withdraw"]


class ActionRequest(BaseModel):
    """The keyword arguments of the `Queue` method that has the action's name."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    version: str | None = None
    seen: AwareDatetime | None = None  # the entry's `changed_at`, as the caller read it

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, fields: dict[str, Any]) -> dict[str, Any]:
        reject_unknown_keys(fields, cls.model_fields)
        return fields


class CandidateRequest(ActionRequest):
    candidate: str
    reason: str = ""


class RecordRequest(CandidateRequest):
    uplift: UpliftInput
    low: UpliftInput
    high: UpliftInput
    broken_guardrails: list[str] = []
    replace: bool = False
    confirm: bool = False


class ClaimRequest(ActionRequest):
    candidate: str | None = None
    experiment: str | None = None
    arm: str | None = None
    first_day: dt.date | None = None


class AmendRequest(CandidateRequest):
    arm: str | None = None
    first_day: dt.date | None = None


_REQUEST_TYPES: dict[Action, type[ActionRequest]] = {
    "amend": AmendRequest,
    "approve": CandidateRequest,
    "claim": ClaimRequest,
    "record": RecordRequest,
    "withdraw": CandidateRequest,
}


def apply_action(
    host: Host, queue: Queue, action: Action, fields: Mapping[str, Any], actor: str
) -> Entry | None:
    """Validate `fields`, apply the action and notify the host. None if a claim finds no entry."""
    request = validate_settings(_REQUEST_TYPES[action], dict(fields), f"The request to {action}")
    was_blocked, is_newly_queued = queue.is_approval_blocked(), False
    entry: Entry | None
    if action == "approve":
        entry, is_newly_queued = queue.apply_approval(by=actor, **dict(request))
    else:
        entry = getattr(queue, action)(by=actor, **dict(request))
    if entry is None:
        return None
    project = queue.project.root.name
    # Each open question warns if it can't be approved.
    reviews = queue.entries(["review"]) if queue.is_approval_blocked() != was_blocked else []
    for candidate in {entry.candidate, *(review.candidate for review in reviews)}:
        host.refresh_review_request(project, candidate)
    if is_newly_queued:
        source = {"batch": entry.latest.batch, "date": str(entry.latest.date)}
        host.announce_promotion({"project": project, **source, "candidates": [entry.candidate]})
    return entry

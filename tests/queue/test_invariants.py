"""The queue's invariants hold for any sequence of runs and actions."""

from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from offab.errors import InputError
from offab.queue import STATES, Queue, apply_run
from offab.queue.records import get_entry_key
from tests.queue.builders import make_decision, make_project, make_result

pytestmark = pytest.mark.slow

names = st.sampled_from("abc")
decisions = st.builds(
    make_decision,
    names,
    st.sampled_from(["promote", "promote", "review", "hold", "reject"]),
    st.sampled_from([0.002, 0.004, 0.009]),
    st.sampled_from("112"),
)
runs = st.tuples(
    st.lists(decisions, min_size=1, unique_by=lambda decision: decision.candidate),
    st.integers(1, 4),
    st.sampled_from(["sweep", "other"]),
)
actions = st.tuples(st.sampled_from(["approve", "claim", "withdraw", "record"]), names)


@settings(max_examples=40)
@given(st.lists(runs | actions, min_size=4, max_size=10))
def test_the_invariants_hold_after_each_step(tmp_path_factory, steps):
    project = make_project(tmp_path_factory.mktemp("shop"), capacity=2)
    queue = Queue.open(project)
    after = {}
    for step in steps:
        is_run = len(step) == 3
        if is_run:
            result = make_result(*step[0], day=step[1], batch=step[2])
            changes = apply_run(project, result)
        else:
            with suppress(InputError):
                values = (0, 0, 0) if step[0] == "record" else ()
                getattr(queue, step[0])(step[1], *values, by="ana")
        before, after = after, {get_entry_key(entry): entry for entry in queue.entries(STATES)}

        queued = [entry for entry in after.values() if entry.state == "queued"]
        assert len(queued) <= 2
        assert all(e.verdict == "promote" or e.approved_by for e in queued)
        assert {get_entry_key(e): e.to_state for e in queue.events()} == {
            k: e.state for k, e in after.items()
        }
        for entry_key, old in before.items():
            assert after[entry_key].latest.date >= old.latest.date
            if is_run and old.state in ("running", "finished"):
                assert after[entry_key] == old
            if old.state == "finished":
                assert after[entry_key] == old
            if is_run and old.withdrawn_by:
                assert after[entry_key].state == "withdrawn"
        if is_run:
            assert apply_run(project, result) == changes
            assert {get_entry_key(entry): entry for entry in queue.entries(STATES)} == after

import pytest

from benchmarks.speed.against_obp import estimate_with_offab, make_small_data

# From obp 0.5.7 on the same data. `make bench ARGS=obp` recomputes and prints them.
OBP = {
    "is": 0.0452361696,
    "snips": 0.0455363134,
    "dr": 0.0450340951,
    "cis": 0.0375851161,
    "dm": 0.0423325624,
    "dr_capped": 0.0417156249,
    "dr_switch": 0.0424674127,
    "dr_shrunk": 0.0416864926,
    "sndr": 0.0450520199,
}


def test_the_estimators_agree_with_obp():
    (actual,) = estimate_with_offab(make_small_data(), list(OBP))
    assert actual == pytest.approx(OBP, rel=1e-6)

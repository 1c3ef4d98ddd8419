"""The schema of a run's result: the stored result.json, and the output of `offab run --json`.

Uplifts are absolute: the candidate's value minus the baseline's. None means that a value can't be
computed. Field names are serialised, so a stored result of schema 1 must validate against them.
"""

from offab.results.base import Reason, Record, Uplift
from offab.results.calibration import CalibrationTest, OnlineCalibration, UncalibratedEstimate
from offab.results.offsets import ArmAssignment, ArmRatio, RepeatEffect, RepeatStatus
from offab.results.online import OnlineEffect, OnlineFindings, OnlineProgress, OnlineTest
from offab.results.quality import JoinMatch, QualityCheck
from offab.results.queue import QueueChanges, QueuePlacement
from offab.results.retrieval import RetrievalEffect
from offab.results.run import (
    Bias,
    CalibrationBin,
    CapPoint,
    Decision,
    Diagnostics,
    Estimate,
    Guardrail,
    Pairs,
    PositionBias,
    PositionBiasSource,
    Provenance,
    RewardQuality,
    RunFailure,
    RunRecord,
    RunResult,
    Slice,
    Support,
    Verdict,
    WeightBin,
)

__all__ = [
    "ArmAssignment",
    "ArmRatio",
    "Bias",
    "CalibrationBin",
    "CalibrationTest",
    "CapPoint",
    "Decision",
    "Diagnostics",
    "Estimate",
    "Guardrail",
    "JoinMatch",
    "OnlineCalibration",
    "OnlineEffect",
    "OnlineFindings",
    "OnlineProgress",
    "OnlineTest",
    "Pairs",
    "PositionBias",
    "PositionBiasSource",
    "Provenance",
    "QualityCheck",
    "QueueChanges",
    "QueuePlacement",
    "Reason",
    "Record",
    "RepeatEffect",
    "RepeatStatus",
    "RetrievalEffect",
    "RewardQuality",
    "RunFailure",
    "RunRecord",
    "RunResult",
    "Slice",
    "Support",
    "UncalibratedEstimate",
    "Uplift",
    "Verdict",
    "WeightBin",
]

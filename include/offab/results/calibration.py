"""The records of the calibration of offline estimates on the results of online tests."""

from offab.results.base import Record


class UncalibratedEstimate(Record):
    """The gate's estimate on the goal before calibration. Each error is one standard deviation."""

    uplift: float
    assumed_error: float  # of the bounds that rest on assumptions, which calibration rescales
    other_error: float  # of the sampling noise and the other bounds


class CalibrationTest(Record):
    """One finished online test and its offline estimate, relative to that estimate's baseline."""

    candidate: str
    version: str
    offline_uplift: float  # before calibration
    online_uplift: float
    assumed_error: float  # as in `UncalibratedEstimate`
    noise: float  # the standard deviation of the two uplifts' difference, apart from that error


class OnlineCalibration(Record):
    """What the project's online results show about the assumed error of its offline estimates."""

    tests: list[CalibrationTest]
    shift: float  # each estimate moves by this multiple of its assumed error
    scale: float  # the factor on each assumed error

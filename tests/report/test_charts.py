from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from offab.report.axes import Axis
from offab.report.charts import Interval, Plot, render_forest_plot


def parse_chart(chart):
    return ElementTree.fromstring(str(chart.__html__()))


def get_coordinate(element, attribute):
    return float(element.get(attribute).removesuffix("%"))


@given(st.lists(st.floats(-1e15, 1e15), min_size=1), st.integers(3, 8))
def test_axis_contains_its_values_and_at_most_max_ticks(values, ticks):
    axis = Axis.from_values(values, max_ticks=ticks)

    assert all(axis.contains(value) for value in values)
    assert 1 <= len(axis.ticks) <= ticks
    assert len({label for _, label in axis.ticks}) == len(axis.ticks)


def test_forest_plot_marks_align_with_its_ticks():
    chart = parse_chart(render_forest_plot([Interval("a", 2, 1, 4)], limit=-1, max_ticks=8))

    ticks = {text.text: get_coordinate(text, "x") for text in chart.iter("text")}
    lines = {
        line.get("class"): (get_coordinate(line, "x1"), get_coordinate(line, "x2"))
        for line in chart.iter("line")
    }
    assert lines == {
        "rule": (ticks["0"], ticks["0"]),
        "limit": (ticks["-1"], ticks["-1"]),
        "accent": (ticks["1"], ticks["4"]),
    }
    assert get_coordinate(chart.find(".//circle"), "cx") == ticks["2"]


def test_outlier_interval_is_clipped_and_has_no_dot():
    rows = [Interval("a", 1, 0, 2), Interval("b", 3, 2, 4), Interval("outlier", 500, -900, 1900)]
    chart = parse_chart(render_forest_plot(rows))

    first, second = (get_coordinate(dot, "cx") for dot in chart.iter("circle"))
    assert second - first > 40
    assert len(chart.findall("div[@title='outlier']//text")) == 2


def test_larger_values_are_higher_and_further_right():
    plot = (
        Plot(Axis(0, 10, []), Axis(0, 4, []), "")
        .add_point(2, 3)
        .add_line([(2, 3), (10, 0)])
        .add_bar(5, 1)
    )
    chart = parse_chart(plot)

    dot = chart.find(".//circle")
    assert (get_coordinate(dot, "cx"), get_coordinate(dot, "cy")) == (20, 25)
    assert chart.find(".//polyline").get("points") == "20.0,25.0 100.0,100.0"
    assert get_coordinate(chart.find(".//rect"), "height") == pytest.approx(25)

"""The table of `offab explore`."""

import math
from textwrap import wrap

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from offab.experiments.exploration import RandomizationOption
from offab.experiments.exploration_advice import (
    ExplorationComparison,
    compute_median_uplift,
    format_option,
)

_MAX_NAMES_SHOWN = 4
_NAME_WIDTH = 22  # one setting, with its value, on a line


def print_exploration_options(comparison: ExplorationComparison, uplift: float) -> None:
    """Print each option's cost, the candidates for which it could prove `uplift`, and advice."""
    table = Table(
        "Production",
        "Goal lost",
        "Position bias",
        "Least provable uplift",
        f"{100 * uplift:.3g}% is provable for",
        box=box.SIMPLE_HEAD,
        pad_edge=False,
    )
    table.columns[0].no_wrap = True
    for option in comparison.options:
        median_uplift, curve_error = compute_median_uplift(option), option.position_bias_error
        table.add_row(
            Text("\n".join(wrap(format_option(option), _NAME_WIDTH))),
            f"{option.cost:.2%}" if option.policy else "",
            "" if curve_error is None else f"±{curve_error:.0%}",
            f"{median_uplift:.1%}" if math.isfinite(median_uplift) else "none",
            Text(_format_provable_candidates(option, uplift)),
        )
    console = Console()
    console.print(table)
    console.print(
        "The reward model predicts the share of the goal lost against today, also for items that "
        "were never shown, so try a small step first. Position bias is the standard error with "
        "which it would be measured. The least provable uplift is what a window of log would show "
        "with 80% power, for the median candidate. --json has it for each."
    )
    for paragraph in comparison.list_advice(uplift):
        console.print(Text(f"\n{paragraph}"))


def _format_provable_candidates(option: RandomizationOption, uplift: float) -> str:
    names = option.list_provable(uplift)
    count = f"{len(names)} of {len(option.detectable)}"
    if len(names) in (0, len(option.detectable)):
        return count
    return f"{count}: {', '.join(names[:_MAX_NAMES_SHOWN])}" + (
        ", ..." if names[_MAX_NAMES_SHOWN:] else ""
    )

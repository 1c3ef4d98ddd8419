"""Progress bars, on standard error and only in a terminal."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TaskID,
    TextColumn,
    TimeElapsedColumn,
)

from offab.runtime.progress import progress_listener


@contextmanager
def show_progress_bars() -> Iterator[None]:
    """Show a bar for each title that `map_with_progress` reports within the block."""
    console = Console(stderr=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
    )
    bars: dict[str, TaskID] = {}
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as progress:

        def update_bar(title: str, completed: int, total: int) -> None:
            if title not in bars:
                bars[title] = progress.add_task(title, total=total)
            progress.update(bars[title], completed=completed)

        token = progress_listener.set(update_bar)
        try:
            yield
        finally:
            progress_listener.reset(token)

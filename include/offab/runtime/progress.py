"""Reports the progress of parallel work to the current context's listener."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from itertools import count

from offab.runtime.parallel import map_in_threads

# Receives the work's title, the number of completed items, and the total number of items.
type ProgressListener = Callable[[str, int, int], None]
progress_listener: ContextVar[ProgressListener] = ContextVar(
    "progress_listener", default=lambda *_: None
)


def map_with_progress[T, R](title: str, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """As `map_in_threads`, and call the listener at the start and after each item."""
    report_progress, completed_counts = progress_listener.get(), count(1)

    def process_item(item: T) -> R:
        with progress_listener.set(lambda *_: None):  # nested work isn't reported
            result = function(item)
        report_progress(title, next(completed_counts), len(items))
        return result

    report_progress(title, 0, len(items))
    return map_in_threads(process_item, items)

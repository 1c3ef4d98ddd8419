"""Runs the quality checks of `offab run` in a child process.

Great Expectations takes seconds to import, on one core. In a child, that import overlaps with
`extract_logs`, the checks overlap with `load_models`, and their memory is freed when it exits.
"""

import gc
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib import util
from queue import SimpleQueue
from threading import Thread
from typing import TYPE_CHECKING

from offab.errors import InputError
from offab.runtime.imports import import_modules
from offab.runtime.parallel import get_thread_count
from offab.runtime.progress import progress_listener

if TYPE_CHECKING:
    from offab.pipeline.run import Run

_LATER_STEP_MODULES = [f"offab.pipeline.{name}" for name in ("accumulate", "estimate", "publish")]
# Great Expectations imports each of these that is installed, for backends that no check uses.
_OPTIONAL_BACKENDS = "azure", "boto3", "botocore", "pyspark", "snowflake", "sqlalchemy", "trino"


@contextmanager
def start_quality_process() -> Iterator[Callable[[Run], None]]:
    """Start the child, and yield a function that does a run's first steps concurrently with it.

    That function is only an optimization: `run_pipeline` does any step that it leaves undone.
    """
    # With NumPy loaded there are few imports left to overlap.
    if "numpy" in sys.modules or get_thread_count() == 1:
        yield lambda run: None
        return
    # If the child fails, the parent repeats its work and reports the error.
    with subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    ) as child:
        try:
            import_modules("offab.pipeline")
            yield partial(_prepare_run, child)
        finally:
            child.kill()


def _prepare_run(child: subprocess.Popen[bytes], run: Run) -> None:
    from offab.pipeline.log_layout import load_log_layout
    from offab.pipeline.steps import extract_logs, load_models_during_checks

    def wait_for_checks() -> bool:
        report_progress = partial(progress_listener.get(), "Checking its quality")
        report_progress(0, 1)
        exit_status = child.wait()
        report_progress(1, 1)
        return exit_status == 0

    if run.is_log_checked:
        child.kill()
    else:
        extract_logs(run)
        with suppress(InputError):  # raised again, and reported, by the next step
            load_log_layout(run)  # stores the layout before the child reads it
        assert child.stdin
        with suppress(BrokenPipeError):
            os.write(child.stdin.fileno(), os.fsencode(run.url) + b"\n")

    import_modules(*_LATER_STEP_MODULES)
    gc.freeze()  # modules are never freed, so later collections can skip them
    load_models_during_checks(run, wait_for_checks)


def _import_scipy_stats_lazily() -> None:
    """Great Expectations spends a quarter of its import on scipy.stats, which no check uses."""
    import scipy

    spec = util.find_spec("scipy.stats")
    assert spec
    assert spec.loader
    spec.loader = util.LazyLoader(spec.loader)
    scipy.stats = sys.modules[spec.name] = util.module_from_spec(spec)
    spec.loader.exec_module(scipy.stats)


def _import_without_backends() -> None:
    """Import Great Expectations as if _OPTIONAL_BACKENDS were absent. The store may need them."""
    hidden_names = [name for name in _OPTIONAL_BACKENDS if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden_names))  # type: ignore[arg-type]
    import_modules("great_expectations")
    for name in hidden_names:
        del sys.modules[name]


def _run_child() -> None:
    """Import the suite, read a run's URL from standard input, and check that run's shards."""
    run_urls: SimpleQueue[str] = SimpleQueue()

    def read_stdin() -> None:
        run_urls.put(os.fsdecode(sys.stdin.buffer.readline().removesuffix(b"\n")))
        sys.stdin.buffer.read()
        os._exit(1)  # end of file: the parent has exited

    # The parent uses the other threads for `load_models`.
    os.environ["OFFAB_THREADS"] = str(max(get_thread_count() // 2, 1))
    Thread(target=read_stdin, daemon=True).start()
    _import_scipy_stats_lazily()
    _import_without_backends()
    import_modules("offab.pipeline.check")
    gc.freeze()
    from offab.pipeline.check import check_shard_groups
    from offab.pipeline.run import ALL_WORK, Run

    check_shard_groups(Run.open(run_urls.get()), ALL_WORK)
    os._exit(0)


if __name__ == "__main__":
    _run_child()

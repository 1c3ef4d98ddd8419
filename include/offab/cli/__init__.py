"""The `offab` command. Each command imports its work when it runs, so that --help is quick."""

import atexit
import gc
import os
import signal
import sys

import typer

from offab.errors import InputError

app = typer.Typer(
    help="Offline A/B testing for recommenders.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _add_commands() -> None:
    """One line for each module of commands."""
    from offab.cli import (
        airflow,
        compare,
        compilation,
        explain,
        export,
        init,
        pareto,
        queue,
        run,
        screen,
        simulate,
        study,
    )

    app.command()(init.init)
    app.add_typer(run.app)
    app.add_typer(queue.app, name="queue")
    app.command("screen")(screen.screen_candidates)
    app.command("explain")(explain.explain_candidate)
    app.command("compare")(compare.compare_candidates)
    app.command("export")(export.export_results)
    app.command()(simulate.simulate)
    app.command("compile")(compilation.compile_kernels)
    app.add_typer(airflow.app, name="airflow")
    app.add_typer(pareto.app, name="pareto")
    app.command()(pareto.metrics)
    app.add_typer(study.app)


_add_commands()


def main() -> None:
    # By default SIGTERM skips every `finally`, which would leave users' rows and child processes.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    atexit.register(gc.freeze)  # a last collection over all the libraries takes half a second
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")  # or its idle threads spin for long
    try:
        app()
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except Exception as error:
        if os.environ.get("OFFAB_TRACEBACK"):
            raise
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        print("Set OFFAB_TRACEBACK=1 to see where it happened.", file=sys.stderr)
        sys.exit(1)

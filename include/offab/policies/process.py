"""Runs user code in worker processes, so that a crash or a hang fails only its own policy."""

import os
import pickle
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen, TimeoutExpired
from threading import Lock
from typing import IO, Any

import pyarrow as pa

from offab.config.policies import ProcessSettings
from offab.errors import InputError
from offab.policies.offab_worker.arrays import PICKLE_PROTOCOL, PackedArray, pack_array

_WORKER_CODE = (
    "import sys; sys.path[0] = sys.argv[1]; from offab_worker.serve import serve; serve()"
)
# Kills its process group when its stdin closes, which happens even if offab gets SIGKILL.
_WATCHDOG_CODE = "import os, signal; os.read(0, 1); os.killpg(0, signal.SIGKILL)"
_NO_TELEMETRY = {"MLFLOW_DISABLE_TELEMETRY": "true", "ORT_DISABLE_TELEMETRY": "1"}


class WorkersStoppedError(Exception):
    """The run is ending and killed the worker, so this is no error of the worker's policy."""


class WorkerManager:
    """Starts each worker in a new process group, whose leader is a watchdog that kills it."""

    def __init__(self, threads_per_worker: int = 1) -> None:
        self.is_stopped = False
        # OpenMP threads that busy-wait for a core make boosted trees twenty times slower.
        openmp = {"OMP_NUM_THREADS": str(threads_per_worker), "OMP_WAIT_POLICY": "PASSIVE"}
        self._default_environment = _NO_TELEMETRY | openmp
        self._watchdogs: set[Popen[bytes]] = set()
        self._lock = Lock()
        # By interpreter. Each stack ends its worker.
        self._idle_workers: dict[str | None, list[tuple[Worker, ExitStack]]] = {}

    def stop(self) -> None:
        """Kill all workers. Pending and later calls raise WorkersStoppedError."""
        with self._lock:
            self.is_stopped = True
            for watchdog in self._watchdogs:
                _kill_process_group(watchdog)
            idle_workers, self._idle_workers = self._idle_workers, {}
        for _, stack in chain.from_iterable(idle_workers.values()):
            stack.close()

    @contextmanager
    def lease_worker(
        self, root: Path, policy: ProcessSettings, source: str
    ) -> Iterator[WorkerLease]:
        """As `start_worker`, but take an idle worker if there is one. Call `stop` in the end.

        A worker takes seconds to import its libraries, which may be longer than it predicts for.
        """
        with self._lock:
            idle_workers = self._idle_workers.get(policy.interpreter)
            worker, stack = idle_workers.pop() if idle_workers else (None, ExitStack())
        with stack:
            if worker:
                worker = replace(worker, source=source)
                worker.call("set_timeout", timeout=policy.timeout_seconds)
            else:
                worker = stack.enter_context(self.start_worker(root, policy, source))
            yield (lease := WorkerLease(worker))
            if lease.is_reusable:
                worker.call("unload_models")
                with self._lock:
                    if not self.is_stopped:
                        idle_workers = self._idle_workers.setdefault(policy.interpreter, [])
                        idle_workers.append((worker, stack.pop_all()))

    @contextmanager
    def start_worker(self, root: Path, policy: ProcessSettings, source: str) -> Iterator[Worker]:
        """Yield a worker with the working directory `root`. `source` prefixes its errors."""
        with ExitStack() as stack:
            command = [sys.executable, "-I", "-S", "-c", _WATCHDOG_CODE]
            watchdog = stack.enter_context(Popen(command, stdin=PIPE, process_group=0))
            traceback_file = stack.enter_context(tempfile.TemporaryFile())
            connection, child_connection = map(stack.enter_context, Pipe())
            descriptors = [child_connection.fileno(), traceback_file.fileno()]
            process = stack.enter_context(
                _spawn_worker(root, policy, self._default_environment, watchdog.pid, descriptors)
            )
            child_connection.close()
            stack.enter_context(self._register_watchdog(watchdog))
            worker = Worker(self, process, connection, traceback_file, source)
            entries = [] if policy.interpreter else sys.path
            import_path = [str(Path(entry).absolute()) for entry in entries]
            worker.call("start", import_path=import_path, timeout=policy.timeout_seconds)
            yield worker

    @contextmanager
    def _register_watchdog(self, watchdog: Popen[bytes]) -> Iterator[None]:
        try:
            with self._lock:
                self._watchdogs.add(watchdog)
                if self.is_stopped:
                    raise WorkersStoppedError
            yield
        finally:
            with self._lock:
                self._watchdogs.discard(watchdog)
                _kill_process_group(watchdog)


def _kill_process_group(leader: Popen[bytes]) -> None:
    # macOS raises PermissionError for a group whose processes have all exited.
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader.pid, signal.SIGKILL)


def _spawn_worker(
    root: Path,
    policy: ProcessSettings,
    default_environment: dict[str, str],
    process_group: int,
    descriptors: list[int],
) -> Popen[bytes]:
    python, environment = sys.executable, default_environment | os.environ
    if policy.interpreter:
        python = str(root / policy.interpreter) if "/" in policy.interpreter else policy.interpreter
        for name in ("PYTHONPATH", "PYTHONHOME"):  # these describe offab's environment
            environment.pop(name, None)
    environment.pop("PYTHONSAFEPATH", None)
    arguments = [str(Path(__file__).parent), *map(str, descriptors)]
    try:
        return Popen(
            [python, "-B", "-u", "-c", _WORKER_CODE, *arguments],
            cwd=root,
            env=environment,
            stdin=DEVNULL,
            stdout=2,  # stderr, so that user code can't corrupt the output of --json
            pass_fds=descriptors,
            process_group=process_group,
        )
    except OSError as error:
        if not policy.interpreter:
            raise
        raise InputError(
            f"interpreter {policy.interpreter} can't be run: {error.strerror}. Set it to the "
            "Python executable of an environment, such as envs/ranker/bin/python."
        ) from None


@dataclass(frozen=True)
class Worker:
    """The client of one worker process."""

    manager: WorkerManager
    process: Popen[bytes]
    connection: Connection
    traceback_file: IO[bytes]  # the worker dumps its stack here when a call times out
    source: str

    def call(self, method: str, /, **arguments: Any) -> Any:
        """Call a method of `offab_worker.serve.Server`. Raise InputError if it fails."""
        try:
            self.connection.send_bytes(pickle.dumps((method, arguments), PICKLE_PROTOCOL))
            error, result = pickle.loads(self.connection.recv_bytes())
        except EOFError, OSError:
            if self.manager.is_stopped:
                raise WorkersStoppedError from None
            error, result = self._describe_exit(has_started=method != "start"), None
        if error:
            raise InputError(f"{self.source}: {error}")
        return result

    def _describe_exit(self, has_started: bool) -> str:
        with suppress(TimeoutExpired):
            self.process.wait(5)
        self.traceback_file.seek(0)
        if lines := self.traceback_file.read().decode(errors="replace").splitlines():
            main_thread = "\n".join(lines).split("\n\n")[-1].splitlines()
            location = next((line.strip() for line in main_thread if line.startswith("  File")), "")
            return (
                f"a call exceeded timeout_seconds, and was stopped at {location}. "
                "Fix the model, or raise timeout_seconds."
            )
        message = f"the worker process ended with status {self.process.returncode}"
        if has_started:
            return f"{message}. Run the code outside offab to find the cause."
        return f"{message} at startup. `interpreter` needs Python 3.10 or later, NumPy and pandas."


@dataclass
class WorkerLease:
    """One policy's use of a worker."""

    worker: Worker
    is_reusable: bool = False  # set by the holder, if the worker has run none of the user's code


def pack_table(table: pa.Table) -> dict[str, Any]:
    """Convert `table` to built-in types, which any version of Python and NumPy can unpickle."""
    columns = {name: _pack_column(table[name]) for name in table.column_names}
    return {"rows": len(table), "columns": columns}


def _pack_column(column: pa.ChunkedArray) -> PackedArray:
    if is_dictionary := pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if is_dictionary or column.type in (pa.string(), pa.large_string()):
        encoded = column.combine_chunks().dictionary_encode(null_encoding="encode")
        return pack_array(encoded.indices.to_numpy(), dictionary=encoded.dictionary.to_pylist())
    if pa.types.is_boolean(column.type) and column.null_count:
        column = column.cast(pa.float64())
    return pack_array(column.to_numpy())

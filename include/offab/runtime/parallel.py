"""A thread pool that shares this machine's cores with OpenMP and BLAS."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context

from threadpoolctl import ThreadpoolController

from offab.errors import InputError


def get_thread_count() -> int:
    """Return OFFAB_THREADS, or the number of cores that CPU affinity and quota allow."""
    from joblib import cpu_count  # joblib imports NumPy, which `offab --help` must not

    setting = os.environ.get("OFFAB_THREADS") or str(cpu_count())
    if not setting.strip().isdecimal():
        raise InputError(f"OFFAB_THREADS is '{setting}'. Set it to a whole number, or unset it.")
    return max(1, int(setting))


def map_in_threads[T, R](
    function: Callable[[T], R], items: Iterable[T], thread_count: int | None = None
) -> list[R]:
    """Return `function` of each item, in order. An error cancels the items not yet started.

    Each call sees the caller's context variables.
    """
    if thread_count == 1:
        return list(map(function, items))
    items, thread_count = list(items), thread_count or get_thread_count()
    # The libraries' threads would compete with the pool's. OpenMP's limit is thread-local.
    controller = ThreadpoolController()
    openmp = controller.select(user_api="openmp")
    openmp_limit = max(thread_count // max(len(items), 1), 1)
    context = copy_context()
    pool = ThreadPoolExecutor(thread_count, initializer=lambda: openmp.limit(limits=openmp_limit))
    try:
        with controller.select(user_api="blas").limit(limits=1):
            return list(pool.map(lambda item: context.copy().run(function, item), items))
    finally:
        pool.shutdown(cancel_futures=True)


def iter_in_threads[T, R](
    function: Callable[[T], R], items: Iterable[T], max_threads: int
) -> Iterator[R]:
    """Yield `function` of each item in order, while threads compute the next `max_threads`.

    Unlike `map_in_threads`, it consumes `items` lazily, so memory is bounded. With one core, it
    starts no thread.
    """
    if (core_count := get_thread_count()) == 1:
        yield from map(function, items)
        return
    thread_count, pending = min(max_threads, core_count), deque[Future[R]]()
    pool = ThreadPoolExecutor(thread_count)
    try:
        for item in items:
            pending.append(pool.submit(copy_context().run, function, item))
            if len(pending) > thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)

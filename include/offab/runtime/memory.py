"""Returns freed memory to the operating system."""

import ctypes
import gc

import pyarrow as pa


def release_free_memory() -> None:
    """Release the pages that Arrow's and C's allocators keep for the threads that freed them.

    A later step has other threads and other allocation sizes, so it would add to those pages.
    """
    gc.collect()  # staging leaves tables in reference cycles
    pa.default_memory_pool().release_unused()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # only glibc has it
        trim(0)

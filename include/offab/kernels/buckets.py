"""The number of hash partitions, which can be imported without loading Numba."""

BUCKET_COUNT = 2**14

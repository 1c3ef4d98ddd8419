"""Numba infrastructure and compiled kernels: arrays in, arrays out.

Nothing here reads settings or data files. Two terms recur. A ragged array is a flat array of values
with `offsets`, such that list i is `values[offsets[i]:offsets[i + 1]]`; an "entry" is an index into
the flat array. A policy's "marginals" have shape (entry_count, position_count), and hold the
probability of each item at each position.
"""

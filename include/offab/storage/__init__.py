"""The files that offab owns: the archive of runs, the log cache, and spilled tables.

It imports none of its modules, so that `partitioning` can be imported without file access.
"""

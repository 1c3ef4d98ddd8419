"""The process: threads, progress, imports, temporary directories and local paths."""

"""Generic statistics, shared by offline and online analysis. No file access."""

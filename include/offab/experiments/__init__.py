"""Online A/B tests: planning their size, routing their rows, and analyzing their results.

Nothing here opens a file or the queue. `offab.pipeline` reads both, and passes in the rows.
"""

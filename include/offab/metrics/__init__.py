"""The value of each kind of metric on the log's own rows, and the responses that it depends on."""

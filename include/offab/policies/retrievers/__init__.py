"""Retrievers: the first stage of a policy, which yields each context's pool of items."""

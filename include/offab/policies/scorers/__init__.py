"""Scorers: the second stage of a policy, which attaches values to a retriever's items.

A scorer is a function `(staging, policy, retriever) -> StagedTable`. The value is usually `score`;
those in `tabulated` stage positions, probabilities or Beta parameters instead.
"""

"""Policies aligned with one block of impressions. Nothing here reads a file or the settings.

A `Block` holds the rows, their contexts, and the actions: the (context, item) pairs that estimates
range over. A policy's *marginals* are its probabilities of showing each item at each position, and
a row's *propensity* is the marginal of the logged item at the logged position.
"""

"""Stages the policies that have `retrieval`: sources -> pools -> distinct pairs -> scores.

`sources` stages each table or pair of embeddings, `retrieved_pools` combines a policy's sources for
each logged context, `distinct_pairs` merges the pools of the policies that share a ranker, and
`ranking` scores those pairs once. Each result is memoized for the policies of one task.
"""

"""Turns a policy's settings into a distribution over slates: retriever -> scorer -> sampler.

`retrievers` supply each context's pool of items, `scorers` attach values to the items and stage
them in the work directory, and `distributions` turn staged pools into probabilities. `kinds` holds
the table that chooses the three for each kind of policy.
"""

"""The retriever of `kind: uniform`: the items of a table, of a list, or of the log."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import pyarrow as pa

from offab.config.policies import UniformPolicy
from offab.errors import InputError
from offab.policies.retrievers.base import PoolBatch, Retriever
from offab.policies.retrievers.table import TableRetriever
from offab.policies.staging import StagingContext


@dataclass(frozen=True)
class _StreamRetriever:
    source: str
    tables: Iterable[pa.Table]

    def iter_batches(self) -> Iterator[PoolBatch]:
        return map(PoolBatch, self.tables)


def create_item_retriever(staging: StagingContext, policy: UniformPolicy) -> Retriever:
    """Return a retriever of `policy.path`, else of `policy.items`, else of the logged items."""
    if policy.path:
        return TableRetriever(staging, policy.path)
    if not policy.items:
        return _StreamRetriever("the log", staging.iter_logged_contexts([*policy.key, "item_id"]))
    if policy.key:
        raise InputError(
            f"`items` applies to all contexts, but `key` is [{', '.join(policy.key)}]. Remove key, "
            "or give a table as path."
        )
    return _StreamRetriever("items", [pa.table({"item_id": policy.items})])

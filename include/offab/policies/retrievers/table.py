"""Retrieves pools from a table that has one row per context and item."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from zlib_ng.zlib_ng import crc32

from offab.config.policies import TablePolicy
from offab.errors import InputError
from offab.policies.retrievers.base import PoolBatch
from offab.policies.score_files import SharedPools, stage_shared_pools
from offab.policies.staging import StagingContext
from offab.sources.files import File
from offab.sources.formats import open_file
from offab.sources.tables import ColumnKind, list_table_files, read_table

# Libraries give a padding entry or a filtered item the lowest float32, -3.4028235e38.
MAX_MASKED_SCORE = -3.4e38


@dataclass(frozen=True)
class TableRetriever:
    """Yields flat batches of the key columns, item_id and `value_columns`."""

    staging: StagingContext
    source: str  # the table's path
    value_columns: dict[str, ColumnKind] = field(default_factory=dict)
    optional_columns: Sequence[str] = ()

    @classmethod
    def from_policy(cls, staging: StagingContext, policy: TablePolicy) -> TableRetriever:
        return cls(staging, policy.path)

    @property
    def id_kinds(self) -> dict[str, ColumnKind]:
        """The columns that identify an entry."""
        return {**self.staging.key_kinds, "item_id": "id"}

    def with_columns(
        self, columns: dict[str, ColumnKind], optional: Sequence[str] = ()
    ) -> TableRetriever:
        """Return a retriever that also reads `columns`, of which `optional` may be absent."""
        return replace(self, value_columns=columns, optional_columns=optional)

    def iter_batches(self) -> Iterator[PoolBatch]:
        columns: dict[str, ColumnKind] = {"item_id": "id", **self.value_columns}
        tables = self.staging.read_keyed_table(self.source, columns, self.optional_columns)
        return map(PoolBatch, tables)

    def read_value_columns(self) -> Iterator[pa.Table]:
        """Stream `value_columns` alone, in the row order that `share_pools` staged."""
        staging = self.staging
        return read_table(
            self.source,
            staging.root,
            self.value_columns,
            rename=staging.column_mapping,
            days=staging.log.days,
        )

    def share_pools(self) -> SharedPools | None:
        """Stage the id columns once for all Parquet tables that store them identically.

        Returns None if the table isn't eligible, or if its id columns are invalid.
        """
        staging, policy = self.staging, self.staging.policy
        id_columns = [staging.column_mapping.get(name, name) for name in self.id_kinds]
        files = list_table_files(self.source, staging.root, staging.log.days)
        digest = staging.shared.memo(
            (self.source, *id_columns), lambda: _compute_columns_digest(files, id_columns)
        )
        if digest is None:
            return None
        # A memoized error may name another policy's file, so the caller reads its own to get one.
        with suppress(InputError):
            return staging.shared.memo(
                (digest, policy.fallback, *policy.key),
                lambda: stage_shared_pools(
                    staging,
                    map(_reject_padding, staging.read_keyed_table(self.source, {"item_id": "id"})),
                ),
            )
        return None


def find_padding_items(table: pa.Table) -> np.ndarray:
    """Return a mask of the rows with the item -1, with which implicit and FAISS pad a list."""
    items = table["item_id"]
    if pa.types.is_unsigned_integer(items.type):
        return np.zeros(len(table), bool)
    return pc.equal(items, pa.scalar("-1").cast(items.type)).to_numpy()


def _reject_padding(table: pa.Table) -> pa.Table:
    """Shared pools need every row, whereas the scores tell whether an item -1 is padding."""
    if find_padding_items(table).any():
        raise InputError("the table may be padded")
    return table


def _compute_columns_digest(files: Sequence[File], columns: list[str]) -> str | None:
    """Return a digest of the Parquet column chunks of `columns`, without decoding them.

    Returns None for another format, for a nested column, or if the files' schemas differ.
    """
    digest, schemas = hashlib.sha256(), set()
    for file in files:
        with open_file(file, columns) as reader:
            names = [reader.find_column(column) for column in columns]
        with file.open() as stream:
            if stream.read(4) != b"PAR1":
                return None
            parquet = pq.ParquetFile(stream)
            schemas.add(parquet.schema_arrow.remove_metadata())
            fields = [field for field in parquet.schema_arrow if field.name in names]
            if any(pa.types.is_nested(field.type) for field in fields):
                return None
            digest.update(repr((file.day, file.hive_partitions, names, fields)).encode())
            for group in map(parquet.metadata.row_group, range(parquet.num_row_groups)):
                for chunk in map(group.column, range(group.num_columns)):
                    if chunk.path_in_schema in names:
                        stream.seek(chunk.dictionary_page_offset or chunk.data_page_offset)
                        content = stream.read(chunk.total_compressed_size)
                        digest.update(repr((len(content), crc32(content))).encode())
            top_level_names = {field.name for field in fields}.union(file.hive_partitions)
            if not top_level_names.issuperset(filter(None, names)):
                return None
    return digest.hexdigest() if len(schemas) == 1 else None

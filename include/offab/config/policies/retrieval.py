"""The setting `retrieval`: the sources of the pool that a formula, a model or a function ranks."""

from typing import Annotated, Any, Final, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, field_validator, model_validator

from offab.config.base import Settings, reject_unknown_keys
from offab.limits import MAX_POOL

# The source that `retrieval: production` resolves to in a union, if production ranks `log.pool`.
LOGGED_POOL: Final = "log.pool"
RETRIEVAL_SCORE, RETRIEVAL_RANK = RETRIEVAL_FEATURES = "retrieval_score", "retrieval_rank"
_MAX_SOURCES = 20


class ContextSettings(Settings):
    """The settings of anything that has a pool for each context: a value of the columns `key`."""

    key: list[str] = ["user_id"]
    # For a context that has no pool: `production` serves as production does, and any other value
    # selects the rows whose key columns all hold it.
    fallback: str | None = None

    @field_validator("key")
    @classmethod
    def _validate_key(cls, key: list[str]) -> list[str]:
        if reserved := sorted({"item_id", "position", "timestamp"} & set(key)):
            raise ValueError(
                f"{reserved[0]} can't be a key: `key` lists the columns of the context"
            )
        return list(dict.fromkeys(key))


class EmbeddingSettings(ContextSettings):
    """The files of a two-tower model."""

    users: str
    items: str
    # For a .npy matrix: the file with the id of each row. By default, a row's index is its id.
    user_ids: str | None = None
    item_ids: str | None = None
    exclude: str | None = None
    columns: dict[str, str] = Field(default_factory=dict)  # canonical name: the tables' name

    @model_validator(mode="after")
    def _validate_embedding_options(self) -> Self:
        known_names = [*self.key, "day", "item_id", "vector", "user_bias", "item_bias"]
        reject_unknown_keys(self.columns, known_names, "columns")
        for side, path, ids in (
            ("user", self.users, self.user_ids),
            ("item", self.items, self.item_ids),
        ):
            if ids and not is_numpy_file(path):
                raise ValueError(f"{side}_ids goes with a .npy matrix, not with {path}; remove it")
        if is_numpy_file(self.users) and (len(self.key) != 1 or self.key == ["day"]):
            raise ValueError(f"{self.users} has one id for each row, so key needs one id column")
        return self

    @property
    def files(self) -> list[str]:
        paths = self.users, self.items, self.exclude, self.user_ids, self.item_ids
        return [path for path in paths if path]


class TableRetrieval(ContextSettings):
    """A table of each context's top items, with an optional `score` and `rank`."""

    path: str
    top_n: int | None = Field(None, ge=1, le=MAX_POOL)  # default: all of the context's rows
    columns: dict[str, str] = Field(default_factory=dict)  # canonical name: the table's name

    @model_validator(mode="after")
    def _validate_column_names(self) -> Self:
        known_names = [*self.key, "day", "valid_from", "item_id", "score", "rank"]
        reject_unknown_keys(self.columns, known_names, "columns")
        return self

    @property
    def files(self) -> list[str]:
        return [self.path]


class EmbeddingRetrieval(EmbeddingSettings):
    """Each context's `top_n` items by the dot product of embeddings."""

    top_n: int = Field(1_000, ge=1, le=MAX_POOL)


def is_numpy_file(path: str) -> bool:
    return path.lower().endswith(".npy")


def _get_source_tag(raw_value: Any) -> str:
    if isinstance(raw_value, str):
        return "<logged>"
    keys = raw_value if isinstance(raw_value, dict) else getattr(raw_value, "__dict__", {})
    return "<embeddings>" if "users" in keys or "items" in keys else "<table>"


def _expand_shorthands(raw_value: Any) -> Any:
    """One source stands for a list of one, and a path for `{path: ...}`."""
    sources = raw_value if isinstance(raw_value, list | tuple) else [raw_value]
    if "production" in sources:  # `parse_batch` has replaced it in a candidate
        raise ValueError("only a batch's candidate can refer to production; declare the source")
    return [
        {"path": source} if isinstance(source, str) and source != LOGGED_POOL else source
        for source in sources
    ]


RetrievalSource = Annotated[
    Annotated[TableRetrieval, Tag("<table>")]
    | Annotated[EmbeddingRetrieval, Tag("<embeddings>")]
    | Annotated[Literal["log.pool"], Tag("<logged>")],
    Discriminator(_get_source_tag),
]
# The union of the sources' pools.
Retrieval = Annotated[
    list[RetrievalSource],
    BeforeValidator(_expand_shorthands),
    Field(min_length=1, max_length=_MAX_SOURCES),
]


def list_source_keys(source: RetrievalSource) -> list[str]:
    return ["request_id"] if isinstance(source, str) else source.key


def list_source_files(source: RetrievalSource) -> list[str]:
    return [] if isinstance(source, str) else source.files

"""The settings of each kind of policy, for production and for candidates.

A policy's version is a digest of its non-default settings, so renaming a field or changing a
default changes the versions in users' queues.
"""

import re
from datetime import date
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    Discriminator,
    Field,
    JsonValue,
    Tag,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)

from offab.config.base import Settings, reject_unknown_keys
from offab.config.evaluation import PRODUCTION
from offab.config.policies.parameters import ExpressionParameters, ExpressionText, parse_scalars
from offab.config.policies.retrieval import (
    ContextSettings,
    EmbeddingSettings,
    Retrieval,
    RetrievalSource,
    list_source_files,
    list_source_keys,
)
from offab.config.policies.sampling import MonteCarloSettings, SamplingSettings
from offab.config.tags import Tags
from offab.limits import MAX_POOL

_RETRIEVAL_ADAPTER: TypeAdapter[Retrieval] = TypeAdapter(Retrieval)


class PolicySettings(Settings):
    """The settings that every kind has."""

    version: str | None = None  # default: a digest of the declaration and its files
    # `earlier`: it was trained only on data older than each row that it is evaluated on.
    trained_until: date | Literal["earlier"] | None = None
    tags: Tags | None = None  # not part of the version

    @property
    def last_training_day(self) -> date | None:
        return self.trained_until if isinstance(self.trained_until, date) else None

    @property
    def can_leak(self) -> bool:
        """Whether it may have been trained on the responses that it is evaluated on."""
        return self.trained_until is None

    @property
    def files(self) -> list[str]:
        """The paths or patterns of its input files, besides `retrieval_files`."""
        return []

    @property
    def retrieval_sources(self) -> list[RetrievalSource]:
        """The sources of its setting `retrieval`."""
        return []

    @property
    def retrieval_files(self) -> list[str]:
        return [path for source in self.retrieval_sources for path in list_source_files(source)]

    @property
    def key_columns(self) -> list[str]:
        """The log columns that identify its context."""
        return []

    @property
    def uses_pool(self) -> bool:
        """Whether it ranks the items of `log.pool`."""
        return False


class MalformedPolicy(PolicySettings):
    """A placeholder for an invalid declaration, so that the rest of its batch still runs."""

    kind: Literal["malformed"]
    error: str


class LoggedPolicy(PolicySettings):
    """A policy whose probability of each logged impression is a column of the log."""

    kind: Literal["logged"]
    column: str

    @property
    def can_leak(self) -> bool:
        return False


class UnknownPolicy(PolicySettings):
    """A logging policy whose propensities were not recorded and can't be recomputed."""

    kind: Literal["unknown"]


class KeyedPolicy(ContextSettings, PolicySettings):
    """A policy with a pool of items for each context, which is a value of the columns `key`."""

    @model_validator(mode="after")
    def _validate_pool_options(self) -> Self:
        if self.uses_pool and set(self.key) - {"user_id"} != {"request_id"}:
            raise ValueError("a policy over log.pool is keyed by request; remove key")
        if self.uses_pool and self.fallback not in (None, "production"):
            raise ValueError(
                f"a policy over log.pool can only have fallback: production, not '{self.fallback}'"
            )
        return self

    @property
    def key_columns(self) -> list[str]:
        return self.key


class TablePolicy(KeyedPolicy):
    """A policy that is read from a table with rows of the keys, item_id and `VALUES`."""

    VALUES: ClassVar[tuple[str, ...]]

    path: str
    columns: dict[str, str] = Field(default_factory=dict)  # canonical name: the table's name

    @model_validator(mode="after")
    def _validate_column_names(self) -> Self:
        known_names = [*self.key, "day", "valid_from", "item_id", *self.VALUES]
        reject_unknown_keys(self.columns, known_names, "columns")
        return self

    @property
    def files(self) -> list[str]:
        return [self.path]


class ProbabilityTablePolicy(TablePolicy):
    """A table of each item's probability at each position."""

    VALUES = ("position", "probability")

    kind: Literal["probabilities"]


class ListTablePolicy(TablePolicy):
    """A table of lists that were sampled from the policy."""

    VALUES = ("draw", "position")

    kind: Literal["lists"]


class ScoreTablePolicy(TablePolicy, SamplingSettings):
    """`kind: scores` with a `path`: a table of scores, or of the inputs of an expression."""

    VALUES = ("score",)

    kind: Literal["scores"]
    score: ExpressionText | None = None  # over the table's columns; default: its column `score`
    parameters: ExpressionParameters = Field(
        default_factory=dict
    )  # values of names in the expression

    @model_validator(mode="before")
    @classmethod
    def _require_source(cls, raw_value: Any) -> Any:
        if isinstance(raw_value, dict) and "path" not in raw_value:
            if "retrieval" in raw_value:
                raise ValueError("give a formula over retrieval as score, such as retrieval_score")
            reject_unknown_keys(raw_value, cls.model_fields)
            raise ValueError("give a table of scores as path, or a formula over log.pool as score")
        return raw_value


class RankerPolicy(KeyedPolicy, SamplingSettings):
    """A policy that can rank the pools of its own `retrieval`, in place of `log.pool`."""

    retrieval: Retrieval | None = None

    @model_validator(mode="before")
    @classmethod
    def _apply_retrieval_defaults(cls, raw_value: Any) -> Any:
        """Add the sources' keys to `key`, and move a fallback to default rows into the sources."""
        if not (isinstance(raw_value, dict) and raw_value.get("retrieval") is not None):
            return raw_value
        try:
            sources = _RETRIEVAL_ADAPTER.validate_python(raw_value["retrieval"])
        except ValidationError:
            return raw_value  # validating the field reports the error, with its location
        if any(getattr(source, "fallback", None) == PRODUCTION for source in sources):
            raise ValueError("fallback: production is a setting of the policy, not of its source")
        if isinstance(key := raw_value.get("key", ["user_id"]), list | tuple):
            key = [*key, *(column for source in sources for column in list_source_keys(source))]
        if (fallback := raw_value.get("fallback")) not in (None, PRODUCTION):
            sources = [
                source.model_copy(update={"fallback": source.fallback or str(fallback)})
                if isinstance(source, ContextSettings) and source.key
                else source
                for source in sources
            ]
            fallback = None
        return raw_value | {"retrieval": sources, "key": key, "fallback": fallback}

    @property
    def retrieval_sources(self) -> list[RetrievalSource]:
        return self.retrieval or []


class LoggedPoolPolicy(RankerPolicy):
    """A policy that ranks the items of `log.pool`, unless it has `retrieval`."""

    key: list[str] = ["request_id"]

    @property
    def uses_pool(self) -> bool:
        return not self.retrieval


class ExpressionPolicy(LoggedPoolPolicy):
    """`kind: scores` without a `path`: an expression over a pool."""

    kind: Literal["scores"]
    score: ExpressionText
    parameters: ExpressionParameters = Field(default_factory=dict)


class ProcessSettings(Settings):
    """The settings of a policy that runs user code in a worker process."""

    interpreter: str | None = None  # another environment's Python executable; default: offab's
    timeout_seconds: float = Field(120, gt=0, le=10**6)  # for one call
    features: list[str] | None = Field(None, min_length=1)  # its input features, in order
    # How it takes a feature whose type neither the pool's file nor the model records.
    types: dict[str, Literal["text", "number", "category"]] = Field(default_factory=dict)


class ModelPolicy(LoggedPoolPolicy, ProcessSettings):
    """A trained ranker."""

    kind: Literal["model"]
    path: str
    output: str | None = None  # the class, target or output to rank by
    # For a model that takes codes: each feature's categories, in the order of their codes.
    categories: dict[str, list[str]] = Field(default_factory=dict)
    # The value that stood for a null in training: in every numeric feature, or by feature.
    missing: float | Literal["nan"] | dict[str, str] | None = None
    iterations: int | None = Field(None, ge=1)  # of boosting; default: the best, or else all

    @field_validator("output", mode="before")
    @classmethod
    def _format_boolean_label(cls, raw_value: Any) -> Any:
        return str(raw_value) if isinstance(raw_value, bool) else raw_value

    @field_validator("categories")
    @classmethod
    def _reject_repeated_categories(cls, categories: dict[str, list[str]]) -> dict[str, list[str]]:
        for name, values in categories.items():
            if len(set(values)) < len(values):
                raise ValueError(f"{name} lists a category twice; keep one")
        return categories

    @property
    def is_movable_uri(self) -> bool:
        """Whether `path` is an alias, a stage or `latest` in MLflow's registry."""
        return bool(re.fullmatch(r"models:/+([^/]+@[^/]+|[^/]+/[^/\d][^/]*)/?", self.path))

    @property
    def files(self) -> list[str]:
        is_registered = self.path.startswith(("models:/", "runs:/"))  # MLflow resolves these
        return [] if is_registered else [self.path]


class EmbeddingPolicy(EmbeddingSettings, KeyedPolicy, SamplingSettings):
    """A two-tower model: it retrieves and scores items by the dot product of embeddings."""

    kind: Literal["embeddings"]
    retrieve: int = Field(1_000, ge=1, le=MAX_POOL)


class PythonPolicy(RankerPolicy, ProcessSettings):
    """A user's function, which returns scores if `sampling` is set, and otherwise lists."""

    REQUIRES_SAMPLING = False

    kind: Literal["python"]
    callable: str = Field(pattern=r"^[\w.]+:[\w.]+$")
    parameters: Annotated[dict[str, JsonValue], BeforeValidator(parse_scalars)] = Field(
        default_factory=dict
    )
    pool: bool = False  # whether it is given a pool, with all features or with `features`

    @model_validator(mode="before")
    @classmethod
    def _apply_pool_defaults(cls, raw_value: Any) -> Any:
        if isinstance(raw_value, dict) and raw_value.get("retrieval") is not None:
            return raw_value | {"pool": True}
        if isinstance(raw_value, dict) and (
            raw_value.get("features")
            or TypeAdapter(bool).validate_python(raw_value.get("pool", False))
        ):
            return {"key": ["request_id"]} | raw_value | {"pool": True}
        return raw_value

    @model_validator(mode="after")
    def _validate_types(self) -> Self:
        if self.types and (not self.pool or "category" in self.types.values()):
            raise ValueError("a function's types are text or number, and need pool: true")
        if self.retrieval and not self.key:
            raise ValueError("a function over retrieval needs at least one column in key")
        return self

    @property
    def uses_pool(self) -> bool:
        return self.pool and not self.retrieval


class ThompsonPolicy(TablePolicy, MonteCarloSettings):
    """Thompson sampling from a table of each item's Beta posterior."""

    VALUES = ("alpha", "beta")

    kind: Literal["thompson"]
    key: list[str] = Field(default_factory=list)
    method: Literal["exact", "monte_carlo"] = "exact"


class UniformPolicy(KeyedPolicy):
    """Uniformly random lists from `items`, from the table `path`, or else from the logged items."""

    kind: Literal["uniform"]
    key: list[str] = Field(default_factory=list)
    items: list[str] | None = Field(None, min_length=1, max_length=MAX_POOL)
    path: str | None = None

    @model_validator(mode="after")
    def _require_single_item_source(self) -> Self:
        if self.items and self.path:
            raise ValueError("give either items or path, not both")
        return self

    @property
    def files(self) -> list[str]:
        return [self.path] if self.path else []

    @property
    def can_leak(self) -> bool:
        return False


SETTINGS_BY_KIND: dict[str, type[PolicySettings]] = {
    "logged": LoggedPolicy,
    "probabilities": ProbabilityTablePolicy,
    "scores": ScoreTablePolicy,
    "model": ModelPolicy,
    "embeddings": EmbeddingPolicy,
    "lists": ListTablePolicy,
    "python": PythonPolicy,
    "thompson": ThompsonPolicy,
    "uniform": UniformPolicy,
}


def get_policy_tag(raw_value: Any) -> str:
    """Return the tag of the member of `Policy` that validates `raw_value`."""
    keys = raw_value if isinstance(raw_value, dict) else getattr(raw_value, "__dict__", {})
    if keys.get("kind") == "scores" and "score" in keys and "path" not in keys:
        return "<pool scores>"
    return f"<{keys.get('kind')}>"


Policy = Annotated[
    Annotated[LoggedPolicy, Tag("<logged>")]
    | Annotated[ProbabilityTablePolicy, Tag("<probabilities>")]
    | Annotated[ScoreTablePolicy, Tag("<scores>")]
    | Annotated[ExpressionPolicy, Tag("<pool scores>")]
    | Annotated[ModelPolicy, Tag("<model>")]
    | Annotated[EmbeddingPolicy, Tag("<embeddings>")]
    | Annotated[ListTablePolicy, Tag("<lists>")]
    | Annotated[PythonPolicy, Tag("<python>")]
    | Annotated[ThompsonPolicy, Tag("<thompson>")]
    | Annotated[UniformPolicy, Tag("<uniform>")]
    | Annotated[MalformedPolicy, Tag("<malformed>")],
    Discriminator(
        get_policy_tag,
        custom_error_type="unknown_kind",
        custom_error_message=f"a policy needs a kind: {', '.join(SETTINGS_BY_KIND)}",
    ),
]

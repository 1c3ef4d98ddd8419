"""The record of a staged table, and the names of the tables that are staged besides policies."""

from datetime import date, timedelta

from pydantic import BaseModel

from offab.config.project import ProjectSettings

# The prefix is reserved, so these can't collide with a candidate's name.
USER_FEATURES, ITEM_FEATURES = "production/#user_features", "production/#item_features"
UNAVAILABLE, POOL = "production/#unavailable", "production/#pool"


class StagedTable(BaseModel):
    """The location and layout of a policy's pools, or of a side table, in the work directory."""

    files: list[str] = []  # spill files, sorted by bucket
    score_file: str | None = None  # the scores, if `files` hold pools that policies can share
    score_type: str = "float64"  # the NumPy dtype of `score_file`
    keys: list[str] = []  # the log columns that identify a context, except `day`
    days: list[int] = []  # if it changes daily: each period's first day, in days since 1970
    valid_from_times: list[int] = []  # or each period's start, in microseconds since 1970
    mean_pool_size: float = 0
    first_position: int | None = None  # the number of the top position, if it has positions
    features: dict[str, bool] = {}  # for a feature table: whether each column is numeric
    modules: list[str] = []  # for a model: the modules of the project that loading it imported
    retrieval_feature: str | None = (
        None  # the pools' value that orders them as their retriever does
    )
    ranker: str | None = None  # equal for policies with `retrieval` that score an item alike
    version: str = ""
    error: str | None = None  # why a candidate couldn't be staged

    @property
    def dates(self) -> list[date]:
        """`days`, as dates."""
        return [date(1970, 1, 1) + timedelta(days=day) for day in self.days]


def get_feature_table_paths(settings: ProjectSettings) -> dict[str, str]:
    """Return the paths of the declared user and item feature tables, by staged name."""
    model = settings.reward_model
    paths = {USER_FEATURES: model.user_features, ITEM_FEATURES: model.item_features}
    return {name: path for name, path in paths.items() if path}


def get_side_table_paths(settings: ProjectSettings) -> dict[str, str]:
    """Return the path of each table that staging reads besides the policies', by staged name."""
    paths = {
        UNAVAILABLE: settings.unavailable and settings.unavailable.path,
        POOL: settings.log.pool and settings.log.pool.path,
    }
    return get_feature_table_paths(settings) | {name: path for name, path in paths.items() if path}

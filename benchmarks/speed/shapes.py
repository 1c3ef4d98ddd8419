"""Simulated projects in the shapes that teams have. Each has one batch, `sweep`."""

import os
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import fsspec
import joblib
import numpy as np
import psycopg
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import yaml
from sklearn.ensemble import HistGradientBoostingClassifier

from benchmarks.speed.measure import BenchmarkSettings
from benchmarks.worlds import make_arms, make_field, make_world
from tests.services import start_postgres_server, start_s3_server

Settings = dict[str, Any]
_FEW_CANDIDATES = 6


def read_files(directory: Path | str) -> None:
    """Decodes every Parquet file once, on all cores."""
    files, root = fsspec.url_to_fs(str(directory))
    for pattern in ("logs/*.parquet", "models/*.parquet"):
        for path in files.glob(f"{root}/{pattern}"):
            with files.open(path) as file:
                pq.ParquetFile(path if isinstance(directory, Path) else file).read()


@dataclass(frozen=True)
class Source:
    """A project that is ready to run, and a function that only reads its inputs."""

    project: Path
    read: Callable[[], object]


def _serve_from_disk(directory: Path) -> AbstractContextManager[Source]:
    return nullcontext(Source(directory, partial(read_files, directory)))


@dataclass(frozen=True)
class Shape:
    description: str  # at full size
    prepare: Callable[[BenchmarkSettings], Path]
    serve: Callable[[Path], AbstractContextManager[Source]] = _serve_from_disk
    has_multiple_shards: bool = True  # even at a tenth of its size


class _ShopWithoutTruth(make_world.Shop):
    def compute_true_rates(self, scores: np.ndarray, temperature: float) -> dict[str, float]:
        """No benchmark reads the truth, which is slow to compute."""
        return {}


def _prepare_shop(bench: BenchmarkSettings, name: str, **parameters: int) -> Path:
    world = replace(make_world.SCENARIOS["large"], **parameters)
    world = replace(
        world,
        users=bench.scale_count(world.users, 100),
        requests=bench.scale_count(world.requests, 1_000),
    )
    return bench.prepare_project(
        name, lambda directory: make_world.write_project(_ShopWithoutTruth(world), directory)
    )


def prepare_large(bench: BenchmarkSettings) -> Path:
    return _prepare_shop(bench, "large")


def prepare_medium(bench: BenchmarkSettings) -> Path:
    return _prepare_shop(
        bench, "medium", users=40_000, requests=400_000, candidates=_FEW_CANDIDATES
    )


def prepare_ranker(bench: BenchmarkSettings) -> Path:
    requests = bench.scale_count(400_000, 2_000)
    return bench.prepare_project(
        "ranker", partial(make_field.make_project, shop="ranker", requests=requests)
    )


def _prepare_arms(bench: BenchmarkSettings) -> Path:
    counts = bench.scale_count(10_000, 400), bench.scale_count(400_000, 4_000)
    return bench.prepare_project(
        "arms", lambda directory: make_arms.write_project(directory, *counts)
    )


def read_project(directory: Path) -> tuple[Settings, Settings]:
    """Return a project's settings and its candidates."""
    batch = yaml.safe_load((directory / "batches/sweep.yaml").read_text())
    return yaml.safe_load((directory / "offab.yaml").read_text()), batch["candidates"]


def write_project_settings(directory: Path, settings: Settings, candidates: Settings) -> None:
    (directory / "batches").mkdir(parents=True, exist_ok=True)
    (directory / "offab.yaml").write_text(yaml.safe_dump(settings))
    (directory / "batches/sweep.yaml").write_text(yaml.safe_dump({"candidates": candidates}))


def _link_files(source: Path, directory: Path, *parts: str) -> None:
    for part in parts:
        (directory / part).mkdir()
        for file in (source / part).iterdir():
            os.link(file, directory / part / file.name)


def _prepare_large_top_k(bench: BenchmarkSettings) -> Path:
    def write(directory: Path) -> None:
        settings, candidates = read_project(source := prepare_large(bench))
        _link_files(source, directory, "logs", "models")
        write_project_settings(
            directory, settings, {n: c | {"sampling": "top_k"} for n, c in candidates.items()}
        )

    return bench.prepare_project("large-top-k", write)


def _prepare_with_string_ids(
    name: str, format_id: Callable[[str, int], str], bench: BenchmarkSettings
) -> Path:
    def write(directory: Path) -> None:
        source = prepare_medium(bench)
        for file in source.glob("[lm]*/*.parquet"):
            table = pq.read_table(file).replace_schema_metadata()
            for column_index, column in enumerate(table.column_names):
                if column.endswith("_id"):
                    numbers, inverse = np.unique(table[column].to_numpy(), return_inverse=True)
                    text = pa.array([format_id(column, number) for number in numbers.tolist()])
                    table = table.set_column(column_index, column, text.take(inverse))
            (directory / file.parent.name).mkdir(exist_ok=True)
            pq.write_table(table, directory / file.relative_to(source))
        write_project_settings(directory, *read_project(source))

    return bench.prepare_project(name, write)


def _prepare_small_files(bench: BenchmarkSettings) -> Path:
    def write(directory: Path) -> None:
        source = _prepare_shop(
            bench, "small", users=1_000, requests=10_000, candidates=_FEW_CANDIDATES
        )
        _link_files(source, directory, "models")
        (directory / "logs").mkdir()
        log = pq.read_table(source / "logs")
        for start in range(0, len(log), 20):
            pq.write_table(log.slice(start, 20), directory / f"logs/{start:08}.parquet")
        write_project_settings(directory, *read_project(source))

    return bench.prepare_project("small-files", write)


_FEATURES = {"p_click": "trees-01", "p_buy": "trees-05", "affinity": "linear-06", "age": "trees-02"}


def _group_records(columns: dict[str, Any], requests: int) -> pa.Array:
    """Split the rows into `requests` equally long lists of records."""
    records = pa.table(columns).to_struct_array().combine_chunks()
    return pa.ListArray.from_arrays(np.arange(requests + 1) * (len(records) // requests), records)


def _prepare_pools(bench: BenchmarkSettings) -> Path:
    """The ranker's requests, each with its scored pool in its own row, and some model files."""

    def write(directory: Path) -> None:
        source = prepare_ranker(bench)
        pool = pq.read_table(source / "models/production.parquet").select(["item_id", "score"])
        for feature, model in _FEATURES.items():
            scores = pq.read_table(source / f"models/{model}.parquet", columns=["score"])
            pool = pool.append_column(feature, scores["score"].cast(pa.float32()))
        log = pq.read_table(source / "logs").replace_schema_metadata()
        requests = log.filter(pa.array(log["position"].to_numpy() == 1))
        shown = _group_records({name: log[name] for name in ("item_id", "click")}, len(requests))
        requests = requests.select(["timestamp", "request_id", "user_id"])
        requests = requests.append_column("shown", shown).append_column(
            "scored",
            _group_records(dict(zip(pool.column_names, pool.columns, strict=True)), len(shown)),
        )
        (directory / "logs").mkdir()
        pq.write_table(requests, directory / "logs/requests.parquet", row_group_size=50_000)

        (directory / "models").mkdir()
        past = pool.slice(0, 30_000).select(list(_FEATURES)).to_pandas()
        clicked = np.random.default_rng(0).random(len(past)) < past["p_click"]
        for n in range(_FEW_CANDIDATES):
            trees = HistGradientBoostingClassifier(max_iter=30, max_depth=2 + n % 3, random_state=n)
            joblib.dump(trees.fit(past, clicked), directory / f"models/{n}.joblib")

    return bench.prepare_project("pools", write)


def _prepare_pool_project(name: str, candidates: Settings, bench: BenchmarkSettings) -> Path:
    def write(directory: Path) -> None:
        _link_files(_prepare_pools(bench), directory, "logs", "models")
        settings, _ = read_project(prepare_ranker(bench))
        settings["log"] |= {"items": "shown", "pool": "scored"}
        served = {key: settings["production"][key] for key in ("kind", "sampling", "epsilon")}
        common = {"sampling": "top_k", "trained_until": "earlier"}
        settings["production"] = served | {"score": "score"}
        write_project_settings(
            directory, settings, {name: policy | common for name, policy in candidates.items()}
        )

    return bench.prepare_project(name, write)


_GRID = {
    "blend": {
        "kind": "scores",
        "score": "p_click * pow(p_buy, alpha)",
        "grid": {"alpha": [n / 10 for n in range(20)]},
    }
}
_MODELS = {
    f"trees-{n}": {"kind": "model", "path": f"models/{n}.joblib", "features": list(_FEATURES)}
    for n in range(_FEW_CANDIDATES)
}


@contextmanager
def _serve_from_s3(world: Path) -> Iterator[Source]:
    with tempfile.TemporaryDirectory() as scratch, start_s3_server(Path(scratch)) as bucket:
        for file in world.glob("[lm]*/*.parquet"):
            fsspec.filesystem("s3").put_file(str(file), f"{bucket}/{file.relative_to(world)}")
        settings, candidates = read_project(world)
        for table in (settings["log"], settings["production"], *candidates.values()):
            table["path"] = f"{bucket}/{table['path']}"
        write_project_settings(Path(scratch, "shop"), settings, candidates)
        yield Source(Path(scratch, "shop"), partial(read_files, bucket))


@contextmanager
def _serve_from_postgres(world: Path) -> Iterator[Source]:
    with (
        tempfile.TemporaryDirectory(dir=world.parent) as scratch,
        start_postgres_server() as url,
        psycopg.connect(url.replace("+psycopg", ""), autocommit=True) as database,
    ):
        log, text = pq.read_table(world / "logs"), pa.BufferOutputStream()
        columns = ", ".join(f'"{name}" integer' for name in log.column_names[1:])
        database.execute(f"CREATE TABLE shown (timestamp timestamptz, {columns})")
        pyarrow.csv.write_csv(log, text)
        with database.cursor().copy("COPY shown FROM STDIN (FORMAT csv, HEADER)") as copy:
            copy.write(text.getvalue().to_pybytes())
        database.execute("CREATE INDEX ON shown (timestamp)")
        database.execute("VACUUM ANALYZE shown")

        def read() -> None:
            with database.cursor().copy("COPY shown TO STDOUT (FORMAT csv, HEADER)") as copy:
                pyarrow.csv.read_csv(pa.py_buffer(b"".join(map(bytes, copy))))
            read_files(directory)

        settings, candidates = read_project(world)
        query = "SELECT * FROM shown WHERE timestamp >= :start AND timestamp < :end"
        os.environ["OFFAB_BENCH_PASSWORD"] = password = database.info.password
        address = {"url": url.replace(password, "${OFFAB_BENCH_PASSWORD}")}
        settings["log"] = {"query": query, "database": address, "window_days": make_world.DAYS}
        _link_files(world, directory := Path(scratch), "models")
        write_project_settings(directory, settings, candidates)
        yield Source(directory, read)


SHAPES = {
    "large-top-k": Shape("as `large`, with top-k candidates", _prepare_large_top_k),
    "large": Shape("10 million rows, pools of 100, 50 softmax candidates", prepare_large),
    "ranker": Shape("400,000 requests with pools of 30, 19 top-k candidates", prepare_ranker),
    "arms": Shape(
        "2 million rows from 20 top-k arms with pools of 40, 19 candidates, and fatigue",
        _prepare_arms,
        has_multiple_shards=False,
    ),
    "pool-grid": Shape(
        "the ranker's pools in the log's rows, and a grid of 20 formulas",
        partial(_prepare_pool_project, "pool-grid", _GRID),
    ),
    "pool-models": Shape(
        "the ranker's pools in the log's rows, and 6 files of boosted trees",
        partial(_prepare_pool_project, "pool-models", _MODELS),
    ),
    "medium": Shape("4 million rows, pools of 100, 6 softmax candidates", prepare_medium),
    "text-ids": Shape(
        "as `medium`, with ids such as user_id-17",
        partial(_prepare_with_string_ids, "text-ids", lambda column, number: f"{column}-{number}"),
    ),
    "uuid-ids": Shape(
        "as `medium`, with UUIDs",
        partial(
            _prepare_with_string_ids,
            "uuid-ids",
            lambda _, n: str(uuid.uuid5(uuid.NAMESPACE_OID, str(n))),
        ),
    ),
    "s3": Shape(
        "as `medium`, with every file on a local S3 server", prepare_medium, _serve_from_s3
    ),
    "postgres": Shape(
        "as `medium`, with the log in a local PostgreSQL", prepare_medium, _serve_from_postgres
    ),
    "heavy-user": Shape(
        "4 million rows, of which one user has 5%, 6 softmax candidates",
        lambda bench: bench.prepare_simulation(
            "heavy-user", 40_000, pool=40, positions=10, candidates=6, top_user_share=0.05
        ),
    ),
    "long-lists": Shape(
        "4 million rows in lists of 100, pools of 200, 6 softmax candidates",
        lambda bench: _prepare_shop(
            bench,
            "long-lists",
            users=10_000,
            requests=40_000,
            pool=200,
            positions=100,
            candidates=6,
        ),
    ),
    "small-files": Shape(
        "100,000 rows in 5,000 files", _prepare_small_files, has_multiple_shards=False
    ),
}

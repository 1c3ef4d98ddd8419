"""Runs a batch of models over a pool, and returns the scores that offab computed."""

import pickle
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pytest

import offab
from offab import InputError, api
from offab.log import pools
from offab.pipeline.stage_policies import load_inputs
from offab.policies import process
from offab.policies.offab_worker import serve
from offab.policies.retrievers import base
from offab.policies.scorers import model

POOL_SIZE = 4
UNIFORM = {"kind": "scores", "score": "0", "sampling": "softmax"}


def add_pool_keys(features):
    """Return `features` as pools of POOL_SIZE items. An existing item_id is kept."""
    rows = np.arange(len(features))
    return features.assign(request_id=rows // POOL_SIZE, item_id=features.get("item_id", rows % 8))


@dataclass
class InProcessWorker:
    """Spares each candidate the seconds that a process needs to import the libraries."""

    source: str
    timeout_seconds: float
    server: serve.Server = field(default_factory=serve.Server)

    def call(self, method, /, **arguments):
        arguments = pickle.loads(pickle.dumps(arguments))
        error, result = serve._dispatch_call(self.server, method, arguments)
        if error:
            raise InputError(f"{self.source}: {error}")
        return result


@contextmanager
def start_in_process_worker(_manager, _root, policy, source):
    yield InProcessWorker(source, policy.timeout_seconds)


class _StagingFinishedError(BaseException):
    """Ends a run before its estimation, with the candidates' errors."""


def _raise_staging_errors(run):
    raise _StagingFinishedError(load_inputs(run).get_staging_errors())


def score_pool(monkeypatch, pool, candidates, pool_path=None, **settings):
    """Return each candidate's scores in the order of `pool`, or else the reason for its refusal.

    `pool_path` is a file that holds `pool`. It is read and scored in small chunks.
    """
    chunks, names = {}, {}
    predict = model._predict

    def record_prediction(loaded_model, materialized_pools, batch, *arguments):
        scores = predict(loaded_model, materialized_pools, batch, *arguments)
        worker = loaded_model.worker
        keys = batch.select_entries(["request_id", "item_id"]).to_pandas().astype(str)
        chunks.setdefault(names[worker.timeout_seconds], []).append(keys.assign(score=scores))
        return scores

    policies = {}
    for index, (name, candidate) in enumerate(candidates.items(), 100):
        names[index] = name  # the timeout identifies a candidate, and keeps it from sharing scores
        policies[name] = {
            "kind": "model",
            "sampling": "top_k",
            "timeout_seconds": index,
        } | candidate
    log = pool[["request_id", "item_id"]][::POOL_SIZE]
    log = log.assign(user_id=log.request_id, position=1, click=log.request_id % 2)
    with monkeypatch.context() as patch, pytest.raises(_StagingFinishedError) as stop:
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setattr(process.WorkerManager, "start_worker", start_in_process_worker)
        patch.setattr(model, "_predict", record_prediction)
        patch.setattr(pools, "_ENTRIES_PER_READ", 50)
        patch.setattr(base, "_ENTRIES_PER_BATCH", 90)
        patch.setattr(api, "estimate_run", _raise_staging_errors)
        offab.evaluate(
            log,
            pool={"path": pool_path or pool},
            production=UNIFORM,
            candidates=policies | {"reference": UNIFORM},
            trained_until="earlier",
            **settings,
        )
    [results] = stop.value.args
    keys = pool[["request_id", "item_id"]].astype(str)
    for name in set(candidates) - set(results):
        results[name] = keys.merge(pd.concat(chunks[name]), how="left")["score"].to_numpy()
    return results


def assert_scores(results, expected):
    """`expected` has the library's scores, or part of the refusal, for each candidate."""
    mismatches = {}
    for name, expected_result in expected.items():
        actual = results[name]
        if isinstance(actual, str) or isinstance(expected_result, str):
            if not isinstance(expected_result, str) or expected_result not in str(actual):
                mismatches[name] = str(actual)[:400]
        elif not (error := np.abs(actual - np.ravel(expected_result)).max()) <= 1e-6:
            mismatches[name] = error
    assert not mismatches, "\n".join(f"{name}: {value}" for name, value in mismatches.items())

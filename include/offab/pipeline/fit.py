"""The step fit_reward_model: reads a bounded sample of the log, and trains the models on it."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np

from offab.errors import InputError
from offab.kernels import hashing
from offab.log.impressions import Impressions
from offab.metrics.columns import MetricColumns
from offab.metrics.responses import collect_responses, list_metric_responses
from offab.pipeline import artifacts
from offab.pipeline.block_splitting import has_user_contexts
from offab.pipeline.blocks import BlockReader, read_blocks
from offab.pipeline.evaluation_inputs import EvaluationInputs
from offab.pipeline.metric_definitions import load_metric_definitions, read_item_table
from offab.pipeline.retrieval_features import list_retrieval_features
from offab.pipeline.reward_estimator import add_import_path, load_estimator_factory
from offab.pipeline.run import Run
from offab.pipeline.stage_policies import load_inputs
from offab.propensity.logging_policy import build_logging_policy
from offab.propensity.logging_spec import LoggingKind
from offab.propensity.traffic import measure_traffic
from offab.reward.block_features import FeatureBuilder, fit_normalizer
from offab.reward.fitted import FittedModels
from offab.reward.offsets import ResponseOffsets
from offab.reward.rank_normalization import RankNormalizer
from offab.reward.sampling import SampledRows, sample_block
from offab.reward.training import (
    TrainingCandidate,
    TrainingSpec,
    split_by_leakage_risk,
    train_models,
)
from offab.runtime.memory import release_free_memory
from offab.runtime.progress import map_with_progress
from offab.storage.spill import read_spill

_MAX_SAMPLED_SCORES = 50_000_000  # the sample's rows times the candidates


def fit_models(run: Run) -> None:
    """Fit and store the models, unless they are already stored."""
    run.compute_if_absent(artifacts.FITTED_MODELS, lambda: _compute_fitted_models(run))


def load_fitted_models(run: Run) -> FittedModels:
    if run.plan.settings.reward_model.estimator:  # its class may be in the project's directory
        add_import_path(run.plan.root)
    return run.load(artifacts.FITTED_MODELS)


def load_inputs_and_models(run: Run) -> tuple[EvaluationInputs, FittedModels]:
    """Return the fitted models, and the inputs that give blocks like those they were fitted on."""
    models = load_fitted_models(run)
    inputs = replace(
        load_inputs(run),
        has_request_contexts=models.has_request_contexts,
        baseline_arm=models.traffic.baseline_arm,
    )
    return inputs, models


def _compute_fitted_models(run: Run) -> FittedModels:
    inputs = load_inputs(run)
    spec = _build_training_spec(run, inputs)
    inputs = replace(inputs, baseline_arm=spec.traffic.baseline_arm)
    rows, normalizers = _read_sample(inputs, spec)
    groups = inputs.settings.estimators.item_groups
    item_groups = read_item_table(groups, inputs.root) if groups else None
    fitted = train_models(spec, rows, normalizers, item_groups, offsets={})
    offsets = ResponseOffsets.estimate(fitted, rows, spec.logging)
    if _needs_request_contexts(inputs, offsets):
        inputs = replace(inputs, has_request_contexts=True)
        rows, normalizers = _read_sample(inputs, spec)
        fitted = train_models(spec, rows, normalizers, item_groups, offsets={})
        offsets = ResponseOffsets.estimate(fitted, rows, spec.logging)
    if offsets.arm_factors:  # the logging policy changes, and the sample's features with it
        spec = replace(spec, traffic=replace(spec.traffic, is_assignment_random=False))
        rows, normalizers = _read_sample(inputs, spec)
    if row_factors := offsets.compute_row_factors(rows):
        fitted = train_models(spec, rows, normalizers, item_groups, row_factors)
    fitted = replace(fitted, has_request_contexts=inputs.has_request_contexts)
    return offsets.attach_to_models(fitted)


def _needs_request_contexts(inputs: EvaluationInputs, offsets: ResponseOffsets) -> bool:
    """Return whether an unknown logging policy's frequencies by user may depend on the responses.

    If it drops an item after a click, that item has a low frequency, and so a large weight.
    """
    return (
        inputs.logging.kind is LoggingKind.UNKNOWN
        and offsets.repeats.status in ("found", "confounded")
        and has_user_contexts(inputs)
    )


def _build_training_spec(run: Run, inputs: EvaluationInputs) -> TrainingSpec:
    settings, log, definitions = inputs.settings, inputs.log, load_metric_definitions(run)
    tables = read_spill(inputs.work_directory, log.files, (0, hashing.BUCKET_COUNT))
    traffic = measure_traffic(map(Impressions, tables), inputs.logging, log.position_count)
    candidates = {
        name: TrainingCandidate(
            policy.can_leak, policy.last_training_day, inputs.staged[name].mean_pool_size
        )
        for name, policy in inputs.candidates_with_pools.items()
    }
    baseline_arm = inputs.logging.arms.get(traffic.baseline_arm)
    has_scores = baseline_arm is not None and baseline_arm.propensity_column is None
    policies = split_by_leakage_risk(
        [traffic.baseline_arm] if has_scores else [], candidates, log.days[0] if log.days else None
    )
    policies = replace(policies, derived=list_retrieval_features(policies.shared, inputs.staged))
    return TrainingSpec(
        logging=inputs.logging,
        traffic=traffic,
        definitions=definitions,
        responses=collect_responses(settings.metrics, definitions),
        candidates=candidates,
        policies=policies,
        declared_examination=select_declared_examination(inputs),
        preferred_responses={
            response.name
            for name, metric in settings.metrics.items()
            for response in list_metric_responses(name, metric, definitions)
            if metric.sign > 0
        },
        log_row_count=log.row_count,
        seed=settings.seed,
        load_estimator_factory=partial(
            load_estimator_factory, settings.reward_model, inputs.root, settings.seed
        ),
    )


def select_declared_examination(inputs: EvaluationInputs) -> np.ndarray | None:
    """Return the values of log.position_bias at the positions that the policies fill."""
    settings, positions = inputs.settings.log, list(map(int, inputs.log.position_labels))
    if settings.position_bias is None:
        return None
    if positions[-1] - settings.first_position >= len(settings.position_bias):
        raise InputError(
            f"log.position_bias has {len(settings.position_bias)} values, but the log's positions "
            f"run from {settings.first_position} to {positions[-1]}. Give a value for each one."
        )
    return np.array(settings.position_bias)[np.array(positions) - settings.first_position]


def _read_sample(
    inputs: EvaluationInputs, spec: TrainingSpec
) -> tuple[SampledRows, dict[str, RankNormalizer]]:
    """Return the training rows, and the normalizer of each policy's scores."""
    log, names, derived = inputs.log, spec.policies.names, spec.policies.derived
    sample_rows = inputs.settings.reward_model.sample_rows
    max_rows = min(sample_rows, _MAX_SAMPLED_SCORES // max(len(spec.candidates), 1))
    # Users are hashed into shards, so the first shards are a random sample of them.
    shard_count = math.ceil(max_rows * len(log.shards) / log.row_count)
    shards = [read_blocks(inputs, shard) for shard in log.shards[:shard_count]]
    first_block = next(shards[0])
    normalizers = dict(
        zip(names, map(fit_normalizer, first_block.iter_policies(names, derived)), strict=True)
    )
    shards[0] = chain([first_block], shards[0])
    del first_block

    def sample_rows_of_block(reader: BlockReader) -> SampledRows:
        logging_policy = build_logging_policy(reader.build_arms(), spec.traffic)
        builder = FeatureBuilder.from_logging_policy(
            logging_policy, normalizers, reader.read_custom_features()
        )
        return sample_block(
            logging_policy,
            builder.build_features(names, reader.iter_policies(names, derived)),
            MetricColumns(reader.block.rows, spec.definitions),
            spec.responses,
            traffic=spec.traffic,
            shared_policy_count=len(spec.policies.shared),
            sample_rows=sample_rows,
        )

    def sample_shard(readers: Iterator[BlockReader]) -> list[SampledRows]:
        return list(map(sample_rows_of_block, readers))

    parts = map_with_progress("Sampling for the reward model", sample_shard, shards)
    rows = SampledRows.concat(list(chain(*parts)), max_rows)
    del parts
    if rows.features.is_large:  # then training has the run's peak memory
        release_free_memory()
    return rows, normalizers

"""The step simulate_propensities: reduces each shard to its sufficient statistics.

The policies' marginals would take a hundred times the log's space, so they aren't stored.
"""

from collections.abc import Iterator
from functools import reduce
from operator import add

from offab.accumulation.accumulate import BlockAccumulator, CandidateResult
from offab.accumulation.plan import EstimationPlan
from offab.accumulation.statistics import CandidateStatistics, ShardStatistics
from offab.errors import InputError
from offab.pipeline import artifacts
from offab.pipeline.blocks import BlockReader, read_blocks
from offab.pipeline.estimation_plan import build_estimation_plan
from offab.pipeline.fit import load_inputs_and_models
from offab.pipeline.run import Run, TaskShare
from offab.propensity.block import Block
from offab.reward.fitted import FittedModels
from offab.reward.predictions import BlockPredictions
from offab.runtime.parallel import get_thread_count, map_in_threads
from offab.runtime.progress import map_with_progress


def accumulate_shards(run: Run, share: TaskShare, *, allow_pooling: bool = True) -> None:
    """Compute and store the statistics of each shard in `share` that has none yet."""
    inputs, models = load_inputs_and_models(run)
    plan = build_estimation_plan(inputs, models, allow_pooling=allow_pooling)
    shard_indices = share.select(range(len(inputs.log.shards)))
    # With fewer shards than threads, each shard's candidates run in parallel.
    threads_per_shard = max(1, get_thread_count() // max(len(shard_indices), 1))

    def compute_statistics(shard_index: int) -> ShardStatistics:
        readers = read_blocks(inputs, inputs.log.shards[shard_index])
        blocks = (_accumulate_block(reader, models, plan, threads_per_shard) for reader in readers)
        return reduce(add, blocks)

    def store_statistics(shard_index: int) -> None:
        artifact = _get_artifact(shard_index, allow_pooling)
        run.compute_if_absent(artifact, lambda: compute_statistics(shard_index))

    map_with_progress("Working out propensities", store_statistics, shard_indices)


def load_merged_statistics(
    run: Run, shard_count: int, *, allow_pooling: bool = True
) -> ShardStatistics:
    """Return the sum of the statistics that `accumulate_shards` stored."""
    shards = (run.load(_get_artifact(index, allow_pooling)) for index in range(shard_count))
    return reduce(add, shards)


def iter_block_predictions(run: Run) -> Iterator[tuple[Block, BlockPredictions]]:
    """Yield each block with the predictions that the accumulation uses, for auditing an estimate.

    The step fit_reward_model must have run.
    """
    inputs, models = load_inputs_and_models(run)
    for shard in inputs.log.shards:
        for reader in read_blocks(inputs, shard):
            yield reader.block, reader.predict_rewards(models)[1]


def _accumulate_block(
    reader: BlockReader, models: FittedModels, plan: EstimationPlan, thread_count: int
) -> ShardStatistics:
    accumulator = BlockAccumulator(*reader.predict_rewards(models), plan)

    def accumulate_candidate(name: str) -> CandidateResult:
        try:
            return accumulator.accumulate_candidate(name, reader.read_candidate(name))
        except InputError as error:
            return CandidateResult(CandidateStatistics(errors=(str(error),)))

    results = map_in_threads(accumulate_candidate, plan.candidates, thread_count)
    return accumulator.build_statistics(dict(zip(plan.candidates, results, strict=True)))


def _get_artifact(shard_index: int, allow_pooling: bool) -> artifacts.Artifact[ShardStatistics]:
    artifact = artifacts.SHARD_STATISTICS if allow_pooling else artifacts.UNPOOLED_STATISTICS
    return artifact[shard_index]

"""Whether a layout suits a model and a pool, from the model's config alone."""

import itertools
from collections.abc import Iterator
from typing import Any

from configs.errors import LockstepError
from configs.replicas import PoolShape
from configs.schema import Layout, RolloutConfig
from workers.model.family import ModelFamily, family_of
from workers.parallel.dims import ParallelDims
from workers.parallel.tensor import STYLES

_SUGGESTIONS = 3


def check_layout(layout: Layout, section: str, model_config: Any, pool: PoolShape | None) -> None:
    """`pool` is None while its size is unknown."""
    problems = _problems(layout, model_config, pool)
    if problems:
        suggested = [_described(each, pool) for each in _nearest_that_work(layout, model_config, pool)]
        experts = f" with expert_model_parallel_size={layout.expert}" if layout.expert > 1 else ""
        raise LockstepError(
            f"{section}: tensor_model_parallel_size={layout.tensor} and pipeline_model_parallel_size={layout.pipeline}"
            f"{experts} cannot work: {'; '.join(problems)}.\nThe nearest layouts that would: {', '.join(suggested)}."
        )
    if pool:
        _check_shards(ParallelDims(layout, pool.size), section)


def check_split_experts(rollout: RolloutConfig, section: str, model_config: Any) -> None:
    """The same for the servers of a `rollout` section."""
    size = rollout.expert_ranks
    family = family_of(model_config)
    problems = list(_expert_problems(size, family)) if size > 1 else []
    if problems:
        experts = family.expert_sizes.experts if family.expert_sizes else 1
        nearest = max(each for each in _divisors(experts) if each < size)
        devices = f" tensor_model_parallel_size={nearest} data_parallel_size=1" if nearest > 1 else ""
        raise LockstepError(
            f"{section}: expert_parallel_size={rollout.expert_parallel_size} cannot work: {problems[0]}. "
            f"This would: expert_parallel_size={nearest}{devices}."
        )


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


def _check_shards(dims: ParallelDims, section: str) -> None:
    divisors = _divisors(dims.fsdp_ranks)
    if dims.shards not in divisors:
        raise LockstepError(
            f"{section}: fsdp_size={dims.shards} does not divide DP = {dims.devices} / {dims.devices_per_pass} = "
            f"{dims.data}. Use {', '.join(map(str, divisors))} or -1."
        )


def _nearest_that_work(asked: Layout, model_config: Any, pool: PoolShape | None) -> list[Layout]:
    def distance(layout: Layout) -> tuple[int, int]:
        """Of two that are equally near, the one that splits the model more comes first."""
        steps = abs(layout.tensor - asked.tensor) + abs(layout.pipeline - asked.pipeline)
        return steps + abs(layout.expert - asked.expert), -layout.tensor * layout.pipeline * layout.expert

    most_devices = pool.size if pool else 2 * asked.tensor * asked.pipeline
    sizes = family_of(model_config).expert_sizes
    experts = sizes.experts if sizes and asked.expert > 1 else 1
    candidates = []
    for tensor, expert in itertools.product(range(1, most_devices + 1), _divisors(experts)):
        candidates += [Layout(tensor, pipeline, expert=expert) for pipeline in range(1, most_devices // tensor + 1)]
    working = [layout for layout in candidates if not _problems(layout, model_config, pool)]
    return sorted(working, key=distance)[:_SUGGESTIONS]


def _described(layout: Layout, pool: PoolShape | None) -> str:
    if pool:
        return str(ParallelDims(layout, pool.size))
    return f"TP {layout.tensor} x PP {layout.pipeline}" + (f" with EP {layout.expert}" if layout.expert > 1 else "")


def _problems(layout: Layout, model_config: Any, pool: PoolShape | None) -> list[str]:
    family = family_of(model_config)
    problems: list[str] = []
    if layout.tensor > 1:
        problems += _tensor_problems(layout.tensor, family)
    if layout.pipeline > 1:
        problems += _pipeline_problems(layout.pipeline, family)
    if layout.expert > 1:
        problems += _expert_problems(layout.expert, family)
    if pool:
        problems += _pool_problems(ParallelDims(layout, pool.size), pool)
    return problems


def _tensor_problems(size: int, family: ModelFamily) -> Iterator[str]:
    plan = family.tensor_plan
    if not plan:
        yield f"transformers has no tensor-parallel plan for {family.text_config.model_type}"
    if unknown := sorted(set(plan.values()) - STYLES):
        yield f"the plan for {family.text_config.model_type} needs the styles {', '.join(unknown)}, which are not built"
    for what, count in family.split_sizes.items():
        if count % size:
            yield f"the model's {count} {what} do not divide by {size}"


def _pipeline_problems(stages: int, family: ModelFamily) -> Iterator[str]:
    if not family.pipeline_plan:
        yield f"transformers has no pipeline plan for {family.text_config.model_type}"
    elif stages > family.depth:
        yield f"{stages} stages are more than the model's {family.depth} layers"


def _expert_problems(size: int, family: ModelFamily) -> Iterator[str]:
    sizes = family.expert_sizes
    if not sizes:
        yield "the model has no experts"
    elif sizes.experts % size:
        yield f"the model's {sizes.experts} experts do not divide by {size}"


def _pool_problems(dims: ParallelDims, pool: PoolShape) -> Iterator[str]:
    if not dims.fills_pool:
        yield (
            f"{dims.tensor} x {dims.pipeline} = {dims.devices_per_pass} does not divide the pool's {pool.size} "
            f"device(s) ({pool.section}.nnodes x {pool.section}.n_gpus_per_node)"
        )
    elif dims.tensor < pool.devices_per_node and pool.devices_per_node % dims.tensor:
        yield f"groups of {dims.tensor} would span nodes of {pool.devices_per_node} devices"
    if dims.fills_pool and dims.devices_per_stage % dims.expert:
        yield f"{dims.expert} does not divide the {dims.devices_per_stage} device(s) of a stage"

"""Whether a layout suits a model and a pool, from the model's config alone."""

from collections.abc import Iterator
from typing import Any

from configs.errors import LockstepError
from configs.replicas import PoolShape
from configs.schema import Layout
from workers.model.family import ModelFamily, family_of
from workers.parallel.dims import ParallelDims
from workers.parallel.tensor import STYLES

_SUGGESTIONS = 3


def check_layout(layout: Layout, section: str, model_config: Any, pool: PoolShape | None) -> None:
    """`pool` is None while its size is unknown."""
    problems = _problems(layout, model_config, pool)
    if problems:
        suggested = [_described(each, pool) for each in _nearest_that_work(layout, model_config, pool)]
        raise LockstepError(
            f"{section}: tensor_model_parallel_size={layout.tensor} and pipeline_model_parallel_size={layout.pipeline} "
            f"cannot work: {'; '.join(problems)}.\nThe nearest layouts that would: {', '.join(suggested)}."
        )
    if pool:
        _check_shards(ParallelDims(layout, pool.size), section)


def _check_shards(dims: ParallelDims, section: str) -> None:
    divisors = [size for size in range(1, dims.fsdp_ranks + 1) if dims.fsdp_ranks % size == 0]
    if dims.shards not in divisors:
        raise LockstepError(
            f"{section}: fsdp_size={dims.shards} does not divide DP = {dims.devices} / {dims.devices_per_pass} = "
            f"{dims.data}. Use {', '.join(map(str, divisors))} or -1."
        )


def _nearest_that_work(asked: Layout, model_config: Any, pool: PoolShape | None) -> list[Layout]:
    def distance(layout: Layout) -> tuple[int, int]:
        """Of two that are equally near, the one that splits the model more comes first."""
        steps = abs(layout.tensor - asked.tensor) + abs(layout.pipeline - asked.pipeline)
        return steps, -layout.tensor * layout.pipeline

    most_devices = pool.size if pool else 2 * asked.tensor * asked.pipeline
    candidates = []
    for tensor in range(1, most_devices + 1):
        candidates += [Layout(tensor, pipeline) for pipeline in range(1, most_devices // tensor + 1)]
    working = [layout for layout in candidates if not _problems(layout, model_config, pool)]
    return sorted(working, key=distance)[:_SUGGESTIONS]


def _described(layout: Layout, pool: PoolShape | None) -> str:
    return str(ParallelDims(layout, pool.size)) if pool else f"TP {layout.tensor} x PP {layout.pipeline}"


def _problems(layout: Layout, model_config: Any, pool: PoolShape | None) -> list[str]:
    family = family_of(model_config)
    problems: list[str] = []
    if layout.tensor > 1:
        problems += _tensor_problems(layout.tensor, family)
    if layout.pipeline > 1:
        problems += _pipeline_problems(layout.pipeline, family)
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


def _pool_problems(dims: ParallelDims, pool: PoolShape) -> Iterator[str]:
    if not dims.fills_pool:
        yield (
            f"{dims.tensor} x {dims.pipeline} = {dims.devices_per_pass} does not divide the pool's {pool.size} "
            f"device(s) ({pool.section}.nnodes x {pool.section}.n_gpus_per_node)"
        )
    elif dims.tensor < pool.devices_per_node and pool.devices_per_node % dims.tensor:
        yield f"groups of {dims.tensor} would span nodes of {pool.devices_per_node} devices"

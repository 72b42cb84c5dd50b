"""Whether a layout suits a model and a pool, from the model's config alone."""

import itertools
import math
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
        others = {"ulysses_sequence_parallel_size": layout.context, "expert_model_parallel_size": layout.expert}
        with_others = "".join(f" with {key}={size}" for key, size in others.items() if size > 1)
        raise LockstepError(
            f"{section}: tensor_model_parallel_size={layout.tensor} and pipeline_model_parallel_size={layout.pipeline}"
            f"{with_others} cannot work: {'; '.join(problems)}.\n"
            f"The nearest layouts that would: {', '.join(suggested)}."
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
        name = "DP x CP" if dims.context > 1 else "DP"
        raise LockstepError(
            f"{section}: fsdp_size={dims.shards} does not divide {name} = {dims.devices} / "
            f"{dims.tensor * dims.pipeline} = {dims.fsdp_ranks}. Use {', '.join(map(str, divisors))} or -1."
        )


def working_layouts(model_config: Any, pool: PoolShape | None, most_devices: int) -> Iterator[Layout]:
    """All that take at most so many devices for a pass, with FSDP over the whole pool."""
    family = family_of(model_config)
    experts = family.expert_sizes.experts if family.expert_sizes else 1
    sizes = _divisors(pool.size) if pool else range(1, most_devices + 1)
    for tensor, pipeline, context in itertools.product(sizes, repeat=3):
        if tensor * pipeline * context <= most_devices:
            layouts = (Layout(tensor, pipeline, expert=expert, context=context) for expert in _divisors(experts))
            yield from (layout for layout in layouts if not _problems(layout, model_config, pool))


def _nearest_that_work(asked: Layout, model_config: Any, pool: PoolShape | None) -> list[Layout]:
    def sizes(layout: Layout) -> tuple[int, ...]:
        return layout.tensor, layout.pipeline, layout.context, layout.expert

    def distance(layout: Layout) -> tuple[int, int]:
        """Of two that are equally near, the one that splits the model more comes first."""
        steps = sum(abs(own - other) for own, other in zip(sizes(layout), sizes(asked), strict=True))
        return steps, -math.prod(sizes(layout))

    def adds_no_kind(layout: Layout) -> bool:
        return (asked.expert > 1 or layout.expert == 1) and (asked.context > 1 or layout.context == 1)

    most_devices = pool.size if pool else 2 * asked.tensor * asked.pipeline * asked.context
    working = filter(adds_no_kind, working_layouts(model_config, pool, most_devices))
    return sorted(working, key=distance)[:_SUGGESTIONS]


def _described(layout: Layout, pool: PoolShape | None) -> str:
    if pool:
        return str(ParallelDims(layout, pool.size))
    context = f" x CP {layout.context}" if layout.context > 1 else ""
    experts = f" with EP {layout.expert}" if layout.expert > 1 else ""
    return f"TP {layout.tensor} x PP {layout.pipeline}{context}{experts}"


def _problems(layout: Layout, model_config: Any, pool: PoolShape | None) -> list[str]:
    family = family_of(model_config)
    problems: list[str] = []
    if layout.tensor > 1:
        problems += _tensor_problems(layout.tensor, family)
    if layout.tensor * layout.context > 1:
        problems += _token_problems(layout, family)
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


def _token_problems(layout: Layout, family: ModelFamily) -> Iterator[str]:
    """Ranks that divide the tokens divide the heads where tokens meet."""
    ranks = layout.tensor * layout.context
    divisor = f"TP x CP = {ranks}" if layout.tensor > 1 and layout.context > 1 else str(ranks)
    if layout.context > 1 and family.heads % ranks:
        yield f"the model's {family.heads} attention heads do not divide by {divisor}"
    if family.state_matrices.layers and family.state_matrices.heads % ranks:
        yield f"the model's {family.state_matrices.heads} recurrent heads do not divide by {divisor}"
    if layout.context > 1 and family.unpackable_layer_kinds:
        yield f"the model's {min(family.unpackable_layer_kinds)} layers need a whole sequence on one device"


def _pipeline_problems(stages: int, family: ModelFamily) -> Iterator[str]:
    if not family.pipeline_plan:
        yield f"transformers has no pipeline plan for {family.text_config.model_type}"
    elif stages > family.depth:
        yield f"{stages} stages are more than the model's {family.depth} layers"
    elif family.vision and family.depth // stages < family.vision.layers_with_features:
        yield f"the first {family.vision.layers_with_features} layers take the tower's features, and need one stage"


def _expert_problems(size: int, family: ModelFamily) -> Iterator[str]:
    sizes = family.expert_sizes
    if not sizes:
        yield "the model has no experts"
    elif sizes.experts % size:
        yield f"the model's {sizes.experts} experts do not divide by {size}"


def _pool_problems(dims: ParallelDims, pool: PoolShape) -> Iterator[str]:
    if not dims.fills_pool:
        context = f" x {dims.context}" if dims.context > 1 else ""
        yield (
            f"{dims.tensor} x {dims.pipeline}{context} = {dims.devices_per_pass} does not divide the pool's "
            f"{pool.size} device(s) ({pool.section}.nnodes x {pool.section}.n_gpus_per_node)"
        )
    elif dims.tensor < pool.devices_per_node and pool.devices_per_node % dims.tensor:
        yield f"groups of {dims.tensor} would span nodes of {pool.devices_per_node} devices"
    if dims.fills_pool and dims.devices_per_stage % dims.expert:
        yield f"{dims.expert} does not divide the {dims.devices_per_stage} device(s) of a stage"

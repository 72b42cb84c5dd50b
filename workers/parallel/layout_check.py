"""Whether a layout suits a model and a pool, from the model's config alone."""

from collections.abc import Iterator
from typing import Any

from configs.errors import LockstepError
from configs.replicas import PoolShape
from configs.schema import Layout
from workers.parallel.tensor import STYLES, tensor_plan

_SPLIT_SIZES = {
    "num_attention_heads": "attention heads",
    "num_key_value_heads": "key-value heads",
    "intermediate_size": "MLP units",
}


def check_layout(layout: Layout, section: str, model_config: Any, pool: PoolShape | None) -> None:
    """`pool` is None while its size is unknown."""
    size = pool.nodes * pool.devices_per_node if pool else None
    if not (problems := list(_problems(layout, model_config, pool))):
        data = size and size // (layout.tensor * layout.pipeline)
        if data and layout.fsdp_size > 0 and data % layout.fsdp_size:
            divisors = ", ".join(str(each) for each in range(1, data + 1) if not data % each)
            raise LockstepError(
                f"{section}: fsdp_size={layout.fsdp_size} does not divide DP = {size} / "
                f"{layout.tensor * layout.pipeline} = {data}. Use {divisors} or -1."
            )
        return
    reach = range(1, (size or 2 * layout.tensor * layout.pipeline) + 1)
    pairs = [(tensor, pipeline) for tensor in reach for pipeline in reach[: len(reach) // tensor]]
    pairs.sort(key=lambda pair: (abs(pair[0] - layout.tensor) + abs(pair[1] - layout.pipeline), -pair[0] * pair[1]))
    working = [pair for pair in pairs if not any(_problems(Layout(*pair), model_config, pool))][:3]
    named = [f"TP {tp} x PP {pp}" + (f" x DP {size // (tp * pp)}" if size else "") for tp, pp in working]
    raise LockstepError(
        f"{section}: tensor_model_parallel_size={layout.tensor} and pipeline_model_parallel_size={layout.pipeline} "
        f"cannot work: {'; '.join(problems)}.\nThe nearest layouts that would: {', '.join(named)}."
    )


def _problems(layout: Layout, model_config: Any, pool: PoolShape | None) -> Iterator[str]:
    config = model_config.get_text_config()
    tensor, pipeline, _ = layout
    if tensor > 1:
        if not (plan := tensor_plan(config)):
            yield f"transformers has no tensor-parallel plan for {config.model_type}"
        if unknown := sorted(set(plan.values()) - STYLES):
            yield f"the plan for {config.model_type} needs the styles {', '.join(unknown)}, which are not built"
        for name, what in _SPLIT_SIZES.items():
            if isinstance(count := getattr(config, name, None), int) and count % tensor:
                yield f"the model's {count} {what} do not divide by {tensor}"
    if pipeline > 1:
        if "layers" not in (config.base_model_pp_plan or {}):
            yield f"transformers has no pipeline plan for {config.model_type}"
        elif pipeline > config.num_hidden_layers:
            yield f"{pipeline} stages are more than the model's {config.num_hidden_layers} layers"
    if pool is None:
        return
    size = pool.nodes * pool.devices_per_node
    described = f"{size} device(s) ({pool.section}.nnodes x {pool.section}.n_gpus_per_node)"
    if size % (tensor * pipeline):
        yield f"{tensor} x {pipeline} = {tensor * pipeline} does not divide the pool's {described}"
    elif tensor < pool.devices_per_node and pool.devices_per_node % tensor:
        yield f"groups of {tensor} would span nodes of {pool.devices_per_node} devices"

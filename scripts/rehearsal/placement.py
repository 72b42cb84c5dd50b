"""Trains and decodes with `meta` as the second device, and finds each operation that also takes a host tensor.

A GPU refuses most of those, and waits for a copy in the rest. `meta` itself lets some through, such as `@` and
`gather`.
"""

import dataclasses
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, get_args
from unittest.mock import patch

import torch
import transformers
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

import workers
from configs.compose import load_config
from configs.schema import Layout
from configs.schema.models import LossMode
from configs.sections import ACTOR, CRITIC, MODEL
from scripts.rehearsal import images
from scripts.rehearsal.compiling import compiled_by
from scripts.rehearsal.findings import Finding
from scripts.rehearsal.meta_device import META, Watching, meta_device, without_kernels
from scripts.rehearsal.ppo import FAST_PATHS, Rank, batch_of, update
from workers.cluster.devices.device import Device
from workers.decoding.requests import Request, Sampling
from workers.decoding.weights import ActorReplica
from workers.model import head
from workers.model.fast_paths import FastPaths
from workers.tokens.batch import TokenBatch
from workers.training.objective import LossTerm, Objective

_WORKERS = Path(workers.__file__).parent
_COPIES = (torch.ops.aten.copy_, torch.ops.aten._foreach_copy_, torch.ops.aten._to_copy)
_WORLD_SIZE = 8
_EVERY_TERM = [
    f"{ACTOR}.use_kl_loss=true",
    f"{ACTOR}.entropy_coeff=0.01",
    "algorithm.rollout_correction.rollout_is=sequence",
]
_OFFLOADING = [
    f"{section}.{kind}_offload=true"
    for section in (f"{ACTOR}.fsdp_config", f"{CRITIC}.fsdp")
    for kind in ("param", "optimizer")
]
_OFFLOADING += [f"{MODEL}.enable_activation_offload=true", f"{CRITIC}.model.enable_activation_offload=true"]
_MODELS: dict[str, dict[str, Any]] = {
    "qwen2": {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},  # In the second layer.
    "gemma2": {"head_dim": 16, "tie_word_embeddings": False},  # A move to meta would untie them.
    "gpt_oss": {"head_dim": 16, "num_local_experts": 4},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "deepseek_v3": {"num_key_value_heads": 4},  # Its first layers have no experts.
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32},
    "nemotron_h": {"layers_block_type": ["linear_attention", "full_attention"], "head_dim": 16},
}
_SAMPLINGS = [
    Sampling(temperature=0),
    Sampling(temperature=0.7, top_k=50, top_p=0.9),
    Sampling(top_p=0.9, repetition_penalty=1.2, records_sets=True),
]


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    overrides: Sequence[str] = ()
    layout: Layout = Layout()  # noqa: RUF009
    fast_paths: FastPaths = FAST_PATHS
    model_type: str = "qwen2"


QUICK = [Case("TP 2 and CP 2 with offloading", _OFFLOADING, Layout(tensor=2, context=2))]
WHOLE = [
    *QUICK,
    Case("a streamed optimizer", [*_OFFLOADING, f"{ACTOR}.fsdp_config.optimizer_streaming=true"]),
    Case("PP 2 with an adapter", [f"{MODEL}.lora_rank=4"], Layout(pipeline=2)),
    Case("TP 2 with EP 4", _OFFLOADING, Layout(tensor=2, expert=4), model_type="qwen3_moe"),
    Case("PP 2 and EP 2 with an adapter", [f"{MODEL}.lora_rank=4"], Layout(pipeline=2, expert=2), model_type="gpt_oss"),
    Case("CP 2 of a hybrid", layout=Layout(context=2), model_type="qwen3_5_text"),
    Case("the fall-backs", fast_paths=dataclasses.replace(FAST_PATHS, tree_kernel=False, fused_head=False)),
    Case("the plain path", fast_paths=dataclasses.replace(FAST_PATHS, packing=False, chunked_head=False)),
    *(Case(model_type, model_type=model_type) for model_type in _MODELS if model_type != "qwen2"),
    Case("TP 2 and CP 2 with images", layout=Layout(tensor=2, context=2), model_type="gemma3"),
    *(Case(f"{model_type} with images", model_type=model_type) for model_type in images.MODEL_TYPES),
]


class _Strays(Watching):
    """A single number may be on the host, as on a GPU."""

    def __init__(self) -> None:
        super().__init__()
        self.on_device = 0
        self.places: dict[str, None] = {}

    def run(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        if function.overloadpacket in _COPIES or not any(each.is_meta for each in tensors):
            return function(*args, **kwargs)
        self.on_device += 1
        if any(each.is_cpu and each.dim() for each in tensors):
            self.places[f"{function.overloadpacket.__name__} at {place_in_workers()}"] = None
            args, kwargs = tree_map_only(Tensor, lambda each: each.to(META), (args, kwargs))  # To find the others too.
        return function(*args, **kwargs)


def place_in_workers() -> str:
    frames = [frame for frame in traceback.extract_stack() if Path(frame.filename).is_relative_to(_WORKERS)]
    return f"{Path(frames[-1].filename).relative_to(_WORKERS.parent)}:{frames[-1].lineno}"


def rehearse(quick: bool) -> Iterator[Finding]:
    with (
        meta_device(_WORLD_SIZE - 1, _WORLD_SIZE) as device,
        compiled_by(without_kernels),
        patch.object(head, "_compiled", lambda function, **_: function),  # Dynamo would stop at the first host tensor.
    ):
        for case in QUICK if quick else WHOLE:
            yield from check(case, device)


def check(case: Case, device: Device) -> Iterator[Finding]:
    config = load_config([*_EVERY_TERM, *case.overrides])
    widths = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes = {"vocab_size": 2000, "num_hidden_layers": 2, **widths}
    if case.model_type in images.MODEL_TYPES:
        shape = images.shape_of(case.model_type, sizes)
    else:
        shape = transformers.AutoConfig.for_model(case.model_type, **sizes | _MODELS[case.model_type])
    with images.first_prompt(shape) as prompt:
        rank = Rank.build(device, config, shape, shape, case.layout, case.fast_paths)
        yield _watched(f"{case.name}, training", lambda: _train(rank, prompt))
        yield _watched(f"{case.name}, decoding", lambda: _decode(rank, prompt))


def _watched(subject: str, run: Callable[[], None]) -> Finding:
    with _Strays() as strays:
        run()
    if strays.places:
        return Finding(subject, f"a host tensor in {', '.join(strays.places)}", True)
    return Finding(subject, f"no host tensor in {strays.on_device:,} operations on the device", not strays.on_device)


def _train(rank: Rank, prompt: images.Prompt) -> None:
    """A step, and a second update with every policy loss, which finds the optimizer where the first left it."""
    batch = batch_of([5, 7, 3], prompt_length=6, keeps_sets=True)
    if prompt.media:
        batch = TokenBatch.of([prompt.ids] * 2, [[1, 2], [3]], [[1, 1], [1]], [0, 0], [prompt.media] * 2)
    rank.step([batch, batch_of([])])
    actor = rank.config.actor_rollout_ref.actor
    terms: list[LossTerm] = []
    for mode in get_args(LossMode):
        with_mode = dataclasses.replace(actor, policy_loss=dataclasses.replace(actor.policy_loss, loss_mode=mode))
        terms += rank.actor_objective(with_mode).terms
    update(rank.actor, Objective(terms, actor), [batch])


def _decode(rank: Rank, first: images.Prompt) -> None:
    """Two turns of sessions that end at different times: with each way of sampling alone, and then with all at once."""
    replica = ActorReplica(rank.actor.device, rank.actor, rank.config.actor_rollout_ref.rollout)
    replica.load_weights()
    replica.capture = lambda run: run
    replica.burst = 8
    if rank.actor.expert_sizes:
        replica.record_routes()
    for samplings in [[each] * 3 for each in _SAMPLINGS] + [_SAMPLINGS]:
        for prompt in [first.ids, (*first.ids, 0, 4, 5)]:
            requests = [
                Request(prompt, sampling, max_new_tokens=2 + index, seed=index, session=str(index), media=first.media)
                for index, sampling in enumerate(samplings)
            ]
            futures = [replica.submit(request) for request in requests]
            replica.serve()
            for future in futures:
                future.result()
    replica.release()

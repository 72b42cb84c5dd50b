"""Counts the graphs that compiled layers take over a PPO step, on one of 8 ranks, with passes of many sizes.

Each takes seconds to compile, and past Dynamo's limit a layer runs uncompiled without a word.
"""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
import transformers
from torch import Tensor

from configs.compose import load_config
from configs.schema import Layout
from configs.sections import ACTOR, MODEL
from scripts.rehearsal.compiling import compiled_by
from scripts.rehearsal.findings import Finding
from scripts.rehearsal.meta_device import meta_device, without_kernels
from scripts.rehearsal.ppo import FAST_PATHS, Rank, batch_of
from workers.cluster.devices.device import Device
from workers.model import head

_WIDTH = 896
_ACTOR = {"hidden_size": _WIDTH, "num_attention_heads": 14, "num_key_value_heads": 2}  # Qwen2.5-0.5B.
_GRAPHS_OF_A_LAYER = 4


@dataclass(frozen=True)
class Case:
    name: str
    overrides: tuple[str, ...] = ()
    critic_width: int = _WIDTH
    forms: int = 3  # The reference's, and the trained roles' with and without gradients.
    sizes: tuple[int, ...] = (_WIDTH, 0, 1, 2, 128, 300, 16384)  # First as many tokens as the model is wide.


QUICK = [Case("one layer of three recomputed", (f"{MODEL}.recomputed_layers=1",))]
WHOLE = [
    *QUICK,
    Case("a narrower critic", critic_width=448, forms=5),
    # The adapter is also switched off, and the first layer's input needs no gradient.
    Case("an adapter", (f"{MODEL}.lora_rank=8",), forms=6),
]


def rehearse(quick: bool) -> Iterator[Finding]:
    with meta_device(world_size=8) as device:
        for case in QUICK if quick else WHOLE:
            yield check(case, device)


def check(case: Case, device: Device) -> Finding:
    count = 0

    def counting(graph: torch.fx.GraphModule, example_inputs: list[Tensor]) -> Callable[..., Any]:
        nonlocal count
        count += not graph.graph.find_nodes(op="call_function", target=torch.ops.higher_order.flex_attention)
        return without_kernels(graph, example_inputs)

    config = load_config([f"{ACTOR}.use_kl_loss=true", *case.overrides])
    actor, critic = (
        transformers.AutoConfig.for_model("qwen2", vocab_size=2000, num_hidden_layers=3, **_ACTOR | widths)
        for widths in ({}, {"hidden_size": case.critic_width})
    )
    paths = dataclasses.replace(FAST_PATHS, compiled_layers=True)
    with compiled_by(counting), patch.object(head, "_compiled", lambda function, **_: function):
        rank = Rank.build(device, config, actor, critic, Layout(), paths)
        rank.step([batch_of([size] if size else []) for size in case.sizes])
    limit = case.forms * _GRAPHS_OF_A_LAYER
    return Finding(case.name, f"{count} graphs, limit {limit}", not 0 < count <= limit)

"""Counts the graphs that Dynamo builds over a PPO run: its start-up checks, prefills, and passes of many sizes.

Past its limit, tree attention ends the run, and the head goes on uncompiled with several copies of its logits.
"""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor
from torch._dynamo.symbolic_convert import InstructionTranslator

from configs.compose import load_config
from configs.schema import Layout
from configs.sections import ACTOR, MODEL, ROLLOUT
from scripts.rehearsal.compiling import compiled_by
from scripts.rehearsal.findings import Finding
from scripts.rehearsal.meta_device import META, meta_device, without_kernels
from scripts.rehearsal.ppo import Rank, batch_of, blank_model
from workers.checks.attention import check_tree_attention
from workers.checks.head import check_head
from workers.cluster.devices.device import Device
from workers.decoding.weights import ActorReplica
from workers.model.fast_paths import AttentionShape, HeadShape
from workers.model.head import chunk_length

_VOCABULARY = 152064
_ACTOR = {"hidden_size": 3584, "num_attention_heads": 28, "num_key_value_heads": 4}  # Qwen2.5-7B.
_CRITIC = {"hidden_size": 896, "num_attention_heads": 14, "num_key_value_heads": 2}  # Qwen2.5-0.5B.
_CHUNK = chunk_length(META, _VOCABULARY)
# Actions in a pass: an idle rank's, one, blocks whole and not, and a last chunk of the head with 0, 1 and 2 rows.
_SIZES = (0, 1, 100, 128, 256, 300, 384, 1000, 1024, _CHUNK, _CHUNK + 1, _CHUNK + 2, 16384)
_ENTROPY_BONUS = (f"{ACTOR}.entropy_coeff=0.01", f"{ROLLOUT}.temperature=0.7")
_ADAPTER = (f"{MODEL}.lora_rank=8", f"{MODEL}.target_modules=[q_proj]")


@dataclass(frozen=True)
class Case:
    name: str
    overrides: tuple[str, ...] = ()
    keeps_sets: bool = False
    cap: float | None = None
    sizes: tuple[int, ...] = _SIZES
    attention_graphs: int = 4  # For each model, one with gradients and one without.

    @property
    def limits(self) -> dict[str, int]:
        """By compiled function. The head has a graph for each of entropy or none, sets or none, one row or several."""
        return {"flex_attention": self.attention_graphs, "_chunk_outputs": 6, "_chunk_gradient": 4}


_EVERYTHING = Case("with an entropy bonus, a cap and kept sets", _ENTROPY_BONUS, keeps_sets=True, cap=30.0)
QUICK = [dataclasses.replace(_EVERYTHING, sizes=(0, 128, 384, _CHUNK + 1))]
WHOLE = [
    Case("by default"),
    Case("with kept sets", keeps_sets=True),
    _EVERYTHING,
    Case("with an adapter", _ADAPTER, attention_graphs=5),
]


def rehearse(quick: bool) -> Iterator[Finding]:
    with meta_device() as device:
        for case in QUICK if quick else WHOLE:
            yield from check(case, device)


def check(case: Case, device: Device) -> Iterator[Finding]:
    counts: Counter[str] = Counter()

    def counting(graph: torch.fx.GraphModule, example_inputs: list[Tensor]) -> Callable[..., Any]:
        counts[InstructionTranslator.current_tx().f_code.co_name] += 1
        return without_kernels(graph, example_inputs)

    with compiled_by(counting), torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        try:
            _run(case, device)
        except torch._dynamo.exc.FailOnRecompileLimitHit:
            yield Finding(f"PPO {case.name}", f"Dynamo's limit was reached at {dict(counts)}", True)
            return
    for function in dict.fromkeys([*case.limits, *counts]):
        count = counts[function]
        limit = case.limits.get(function, 0)
        yield Finding(f"PPO {case.name}, {function}", f"{count} graphs, limit {limit}", not 0 < count <= limit)


def _run(case: Case, device: Device) -> None:
    config = load_config([f"{ACTOR}.use_kl_loss=true", *case.overrides])
    rollout = config.actor_rollout_ref.rollout
    # Two layers, since the first one's inputs need no gradient if only an adapter trains.
    sizes = {"vocab_size": _VOCABULARY, "num_hidden_layers": 2, "final_logit_softcapping": case.cap}
    shapes = [transformers.AutoConfig.for_model("qwen2", **sizes, **widths) for widths in (_ACTOR, _CRITIC)]
    for shape in shapes:
        blank_model(shape)  # A run has opened it by now. Importing a model's classes outdates attention's graphs.
        head_size = shape.hidden_size // shape.num_attention_heads
        heads = AttentionShape(shape.num_attention_heads, shape.num_key_value_heads, head_size, has_window=False)
        check_tree_attention(device, [heads])
    check_head(device, HeadShape(_VOCABULARY, False, 1.0, case.cap), rollout.log_prob_temperature)

    rank = Rank.build(device, config, shapes[0], shapes[1], Layout())
    replica = ActorReplica(device, rank.actor, rollout)
    replica.load_weights()
    for length in filter(None, case.sizes):
        with torch.no_grad(), replica.decoder(None) as decoder:
            decoder.start([[1] * length], [1], [None])
    rank.step([batch_of([size] if size else [], keeps_sets=case.keeps_sets) for size in case.sizes])

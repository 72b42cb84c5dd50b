"""Counts the host's synchronisations and kernel launches for each micro-batch and each decoding step.

At a synchronisation the GPU runs dry. An update and a burst of tokens need a few at their ends, so each count is the
difference between two runs that differ by one micro-batch, or by one step.
"""

import dataclasses
from collections.abc import Callable, Iterator
from unittest.mock import patch

import transformers

from configs.compose import load_config
from configs.schema import Layout
from configs.sections import ACTOR
from scripts.rehearsal.compiling import compiled_by
from scripts.rehearsal.counting import Counting
from scripts.rehearsal.findings import Finding
from scripts.rehearsal.meta_device import meta_device
from scripts.rehearsal.ppo import FAST_PATHS, Rank, batch_of
from workers.cluster.devices.device import Device
from workers.decoding.requests import Request, Sampling
from workers.decoding.weights import ActorReplica
from workers.model import head

_LAYERS = 2
_WIDTHS = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
_PHASES = ("reference", "critic's update", "actor's update")
_BURST = 8


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    layout: Layout = Layout()  # noqa: RUF009
    compiles: bool = False
    decodes: bool = False


QUICK = [Case("DP 8", decodes=True)]
WHOLE = [*QUICK, Case("DP 8, compiled", compiles=True), Case("TP 2, PP 2 and CP 2", Layout(2, 2, context=2))]


def rehearse(quick: bool) -> Iterator[Finding]:
    with meta_device(rank=7, world_size=8) as device:
        for case in QUICK if quick else WHOLE:
            yield from check(case, device)


def check(case: Case, device: Device) -> Iterator[Finding]:
    config = load_config([f"{ACTOR}.use_kl_loss=true", f"{ACTOR}.entropy_coeff=0.01"])
    shape = transformers.AutoConfig.for_model("qwen2", vocab_size=2000, num_hidden_layers=_LAYERS, **_WIDTHS)
    batch = batch_of([5, 7, 3], prompt_length=6)
    counting = Counting()
    # The head's fused functions count as their operations, which takes less time to trace.
    with compiled_by(counting.backend), patch.object(head, "_compiled", lambda function, **_: function):
        paths = dataclasses.replace(FAST_PATHS, compiled_layers=case.compiles)
        rank = Rank.build(device, config, shape, shape, case.layout, paths)
        for phase in _PHASES:

            def run(count: int, phase: str = phase) -> None:
                rank.phases([batch] * count)[phase]()

            yield _of_one_more(f"{case.name}, a micro-batch of the {phase}", counting, run)
        if case.decodes:
            yield from _decoding(rank, counting)


def _decoding(rank: Rank, counting: Counting) -> Iterator[Finding]:
    replica = ActorReplica(rank.actor.device, rank.actor, rank.config.actor_rollout_ref.rollout)
    replica.load_weights()
    replica.burst = _BURST

    def run(steps: int) -> None:
        requests = [Request((1, 2, 3), Sampling(top_p=0.9), max_new_tokens=1 + steps, seed=seed) for seed in range(4)]
        futures = [replica.submit(request) for request in requests]
        replica.serve()
        for future in futures:
            future.result()

    for name, capture in [("without graphs", None), ("with a CUDA graph", counting.capture)]:
        replica.capture = capture
        yield _of_one_more(f"a decoding step with top-p, {name}", counting, run)


def _of_one_more(subject: str, counting: Counting, run: Callable[[int], None]) -> Finding:
    with counting:
        run(1)  # What is done once, such as compiling, is in neither count.
    with counting.from_zero():
        run(2)
    launches, compiled_calls, waits = counting.launches, counting.compiled_calls, counting.waits
    with counting.from_zero():
        run(3)
    added = counting.waits - waits
    launches = counting.launches - launches
    places = f" at {', '.join(added)}" if added else ""
    figure = (
        f"{added.total()} synchronisation(s){places}, {launches} launches and "
        f"{counting.compiled_calls - compiled_calls} compiled graphs; {(waits - added - added).total()} at the ends"
    )
    return Finding(subject, figure, bool(added) or launches <= 0)

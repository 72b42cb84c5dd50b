"""Looks at a run's engine after the first update: its weights, its sleep and its CUDA graphs."""

import asyncio
import re
import time
from collections.abc import Iterator

import numpy as np
import torch

from trainer.doctor.checks.training import plain
from trainer.doctor.checks.training.live import LiveRun
from trainer.doctor.checks.training.task import RUN_FOLDER
from trainer.doctor.job import Finding, Status
from workers.cluster.devices.device import Device
from workers.decoding.requests import Generation, Request, Sampling
from workers.tokens.arrays import Floats
from workers.tokens.batch import TokenBatch
from workers.tokens.columns import LOG_PROBS

TOLERANCE = 0.1  # Of log-probs, and of a gradient relative to its norm. Healthy bf16 stays well below it.

_PROMPT = tuple(range(40, 72))
_SAMPLES = 4
_TOKENS = 16
_RELEASE_SECONDS = 10.0
# What each server logs once it has captured its graphs for decoding.
_CAPTURED = {"vllm": r"Graph capturing finished.*", "sglang": r"Capture \w+ decode CUDA graph end.*"}


def sync_findings(run: LiveRun) -> Iterator[Finding]:
    """The distance from the first weights shows that an engine which had kept them would fail."""
    replies = _sample(run)
    gap = _gap_to_actor(run, replies)
    model = plain.first_model().requires_grad_(False)
    before_update = np.concatenate([plain.log_probs(model, _PROMPT, reply.token_ids) for reply in replies])
    distance = _gap(replies, before_update)
    detail = f"log-probs are {gap:.4f} from the updated actor's, and {distance:.2f} from those before the update"
    yield Finding.judged(gap < TOLERANCE < distance, "Weight sync", detail)


def sleep_findings(run: LiveRun) -> Iterator[Finding]:
    if run.roles.actor.pool.device_type == "cuda":
        yield _sleep_and_measure(run)
    else:
        run.engine.sleep()
        yield Finding(Status.SKIPPED, "Memory released in sleep", "needs a GPU")
    run.engine.wake()
    gap = _gap_to_actor(run, _sample(run))
    detail = f"after waking, log-probs are {gap:.4f} from the actor's"
    if "Using V2 Model Runner" in _server_logs():
        detail += ", with Model Runner V2"
    yield Finding.judged(gap < TOLERANCE, "Sleep and wake", detail)


def graph_findings(run: LiveRun) -> Iterator[Finding]:
    """A server may go on without graphs by itself, and then the other findings would say nothing about them."""
    rollout = run.rollout
    if rollout.name in _CAPTURED and not rollout.enforce_eager:
        logged = re.search(_CAPTURED[rollout.name], _server_logs())
        yield Finding.judged(bool(logged), "CUDA graphs", logged[0] if logged else "the server's log shows no capture")


def _sleep_and_measure(run: LiveRun) -> Finding:
    """At least half of what the engine should hold: its share of the GPU, or the embedded one's bf16 weights."""
    rollout = run.rollout
    devices = run.roles.actor.pool.devices
    if rollout.name == "embedded":
        memory_in_use = _memory_of_own_tensors
        held = 2.0 * plain.first_model().num_parameters()
    else:
        memory_in_use = _memory_of_all_processes
        held = rollout.gpu_memory_utilization * devices.call(_total_memory)[0]
    [awake] = devices.call(memory_in_use)
    run.engine.sleep()
    deadline = time.monotonic() + _RELEASE_SECONDS
    while True:
        released = awake - devices.call(memory_in_use)[0]
        if released >= held / 2 or time.monotonic() > deadline:
            break
        time.sleep(0.5)
    detail = f"{released / 2**20:,.1f} MiB, of about {held / 2**20:,.1f} that the engine holds"
    return Finding.judged(released >= held / 2, "Memory released in sleep", detail)


def _memory_of_own_tensors(device: Device) -> int:
    return torch.cuda.memory_allocated()


def _memory_of_all_processes(device: Device) -> int:
    device.release_memory()  # Or the actor's cache would pass for the server's memory.
    free, total = torch.cuda.mem_get_info()
    return total - free


def _total_memory(device: Device) -> int:
    return torch.cuda.mem_get_info()[1]


def _sample(run: LiveRun) -> list[Generation]:
    """A group on each replica, all at once."""
    engine = run.engine
    groups = len(engine.clients)

    async def sample_group(group: int) -> list[Generation]:
        requests = [Request(_PROMPT, Sampling(), _TOKENS, group * _SAMPLES + n, group, n) for n in range(_SAMPLES)]
        return await asyncio.gather(*map(engine.clients[group].generate, requests))

    async def sample_all() -> list[Generation]:
        replies = []
        for own in await asyncio.gather(*map(sample_group, range(groups))):
            replies += own
        return replies

    return run.supervisor.run(sample_all())


def _gap_to_actor(run: LiveRun, replies: list[Generation]) -> float:
    responses = [reply.token_ids for reply in replies]
    masks = [[1] * len(ids) for ids in responses]
    batch = TokenBatch.of([_PROMPT] * len(replies), responses, masks, [0] * len(replies))
    limits = run.rollout.pass_limits
    return _gap(replies, run.roles.actor.output(LOG_PROBS, batch, limits))


def _gap(replies: list[Generation], log_probs: Floats) -> float:
    """The mean of the reply that differs most, so that one bad replica among many shows. All are equally long."""
    differences = np.abs(np.array([reply.log_probs for reply in replies]) - log_probs.reshape(len(replies), -1))
    return float(differences.mean(1).max())


def _server_logs() -> str:
    return "\n".join(path.read_text(errors="replace") for path in RUN_FOLDER.glob("servers/*.log"))

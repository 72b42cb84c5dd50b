"""Steps on two server replicas with long-tailed lengths, and the agent loop beside a bare client of them."""

import asyncio
import dataclasses
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import cast

import aiohttp

from configs.compose import load_config
from configs.sections import ROLLOUT
from configs.user_code import UserCode
from rollout.agents.generation import request_seed
from rollout.engines.protocol import Engine
from rollout.engines.servers.command import DIALECTS
from rollout.engines.servers.engine import ServerClient
from rollout.prompts import Prompt
from rollout.trajectory import SessionId
from scripts.benchmarking.running import as_overrides
from scripts.benchmarking.steps import agent_settings
from scripts.benchmarking.user_code import tail_length
from scripts.benchmarking.workloads import Bench
from trainer.collection.groups import Groups
from trainer.collection.launched import Launch
from trainer.collection.rollouts import RolloutSource
from trainer.command_log import log_to_stderr
from trainer.data.stream import as_prompts
from trainer.fit import Trainer
from trainer.run.attempt import Attempt, Run
from trainer.run.launch import launch
from trainer.run.rollouts import start_rollouts
from trainer.run.stopping import Stop
from workers.decoding.requests import Request
from workers.roles.roster import Roles

_LIMIT = 256


def measure(bench: Bench, engine: str) -> None:
    settings = {
        **bench.settings(4),
        **agent_settings("long_tailed"),
        f"{ROLLOUT}.n": 4,
        f"{ROLLOUT}.name": engine,
        f"{ROLLOUT}.server_python": getattr(bench.options, f"{engine}_python"),
        "data.max_response_length": _LIMIT,
        "data.max_prompt_length": 256,
        "trainer.n_gpus_per_node": 2,
        "trainer.save_freq": -1,
        "trainer.default_local_dir": tempfile.mkdtemp(prefix=f"{engine}-", dir=bench.folder),
    }
    os.environ["RAY_ADDRESS"] = "local"
    log_to_stderr()
    figures: dict[str, list[float]] = defaultdict(list)
    attempts: list[Attempt] = []

    def start_source(attempt: Attempt) -> tuple[RolloutSource, Roles]:
        attempts.append(attempt)
        return start_rollouts(attempt)

    def drive(trainer: Trainer) -> None:
        _drive(trainer, attempts[-1].run, bench, figures)

    launch(load_config(as_overrides(settings)), UserCode.given(), Stop(), start_source=start_source, drive=drive)
    print(f"\n| {engine} | Mean (range) |\n|---|---|")
    for name, values in figures.items():
        print(f"| {name} | {fmean(values):.2f} ({min(values):.2f}-{max(values):.2f}) |")


def _drive(trainer: Trainer, run: Run, bench: Bench, figures: dict[str, list[float]]) -> None:
    source = cast(RolloutSource, trainer.source)
    engine = source.collector.engine
    engine.sync_weights()
    trainer.train(1)
    for step in range(2, bench.options.steps + 2):
        metrics = trainer.train(step).metrics
        for name in ("step", "gen", "sleep", "update_actor", "update_weights"):
            figures[f"timing_s/{name}"].append(metrics[f"timing_s/{name}"])
        figures["perf/replica_idle_ratio"].append(metrics["perf/replica_idle_ratio"])
    prompts = as_prompts(run.inputs.train_rows[: run.config.data.train_batch_size], "bare")
    sides: dict[str, Callable[[], float]] = {
        "agent loop": lambda: _agent_loop_seconds(source, prompts),
        "bare client": lambda: asyncio.run(_bare_seconds(run, engine, prompts)),
    }
    for turn in range(bench.options.rounds):
        order = list(sides) if turn % 2 == 0 else list(reversed(sides))
        for name in order:
            started = time.perf_counter()
            engine.sync_weights()  # It also clears the prefix caches.
            figures["Seconds of a sync without a wake"].append(time.perf_counter() - started)
            figures[f"Seconds to generate, {name}"].append(sides[name]())
        ours = figures["Seconds to generate, agent loop"][-1]
        bare = figures["Seconds to generate, bare client"][-1]
        figures["The agent loop's share of the bare client's throughput"].append(bare / ours)


def _agent_loop_seconds(source: RolloutSource, prompts: Sequence[Prompt]) -> float:
    groups = Groups(source.collector, [prompt.row for prompt in prompts], source.training.plan)
    groups.launch([Launch(prompt) for prompt in prompts])
    groups.take(len(prompts))
    return groups.activity.seconds


async def _bare_seconds(run: Run, engine: Engine, prompts: Sequence[Prompt]) -> float:
    """The same requests, straight to the servers and not streamed. Groups go to the replicas in turn."""
    config = run.config.actor_rollout_ref.rollout
    plan = run.inputs.train_plan
    addresses = [await cast(ServerClient, client).server.address.remote() for client in engine.clients]

    async def ask(session: aiohttp.ClientSession, request: Request) -> None:
        call = DIALECTS[config.name].generate(request, config)
        url, key = addresses[request.group % len(addresses)]
        headers = {"Authorization": f"Bearer {key}", **call.headers}
        async with session.post(url + call.route, json=call.body | {"stream": False}, headers=headers) as response:
            response.raise_for_status()
            await response.json()

    requests = []
    for group, prompt in enumerate(prompts):
        first = Request(tuple(run.inputs.renderer.ids(prompt.row)), plan.sampling, 0, 0, group)
        for sample in range(plan.samples):
            length = tail_length(prompt.row.origin, sample, _LIMIT)
            seed = request_seed(plan.seed, SessionId(prompt.uid, sample))
            requests.append(dataclasses.replace(first, max_new_tokens=length, seed=seed))
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(3600)
    ) as session:
        started = time.perf_counter()
        await asyncio.gather(*(ask(session, request) for request in requests))
        return time.perf_counter() - started

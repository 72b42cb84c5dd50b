"""Runs sessions concurrently in Ray workers."""

import asyncio
import hashlib
from dataclasses import dataclass
from typing import Any

import ray

from configs.schema import PolicyModelConfig
from rollout.engine import EngineClient
from rollout.prompts import Prompt, PromptFormat, PromptRenderer
from rollout.trajectory import Session, SessionId, Trajectory
from workers.cluster.pool import UNBOUNDED_CALLS
from workers.cluster.waiting import wait_all
from workers.decoding.requests import Request, Sampling
from workers.model.files import load_tokenizer

_STOP_REASONS = {"stop": "completed", "length": "finish_length", "abort": "finish_abort"}


@dataclass(frozen=True)
class GenerationPlan:
    """How each prompt of a batch is answered."""

    samples: int
    sampling: Sampling
    response_length: int
    context_length: int
    seed: int
    validating: bool


def request_seed(seed: int, session: SessionId) -> int:
    """63 bits, which every engine accepts. A training uid holds the step and the place in the batch."""
    digest = hashlib.blake2b(f"{seed}/{session.uid}/{session.session_id}".encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


class AgentWorker:
    async def prepare(self, model: PolicyModelConfig, prompt_format: PromptFormat) -> None:
        self._renderer = PromptRenderer(load_tokenizer(model), prompt_format)

    async def run_group(self, engine: EngineClient, prompt: Prompt, group: int, plan: GenerationPlan) -> list[Session]:
        prompt_ids = self._renderer.ids(prompt.row)
        budget = min(plan.response_length, plan.context_length - len(prompt_ids))

        async def single_turn(session: SessionId) -> Session:
            seed = request_seed(plan.seed, session)
            request = Request(tuple(prompt_ids), plan.sampling, budget, seed, group, session.session_id)
            generation = await engine.generate(request)
            trajectory = Trajectory(prompt_ids, rollout_log_probs=[])
            trajectory.append_response_tokens(generation.token_ids, generation.log_probs)
            answer = self._renderer.tokenizer.decode(trajectory.response_ids, skip_special_tokens=True)
            return Session(session, [trajectory], _STOP_REASONS[generation.finish_reason], answer)

        return await asyncio.gather(*(single_turn(SessionId(prompt.uid, index)) for index in range(plan.samples)))


class AgentPool:
    """Its processes start at once and import in the background; `prepare` waits for them."""

    def __init__(self, size: int) -> None:
        actor: Any = ray.remote(AgentWorker)
        # They mostly wait, so they claim no CPU, and every group of a batch is in flight at once.
        self._workers = [actor.options(num_cpus=0, max_concurrency=UNBOUNDED_CALLS).remote() for _ in range(size)]

    def prepare(self, model: PolicyModelConfig, prompt_format: PromptFormat) -> None:
        wait_all([worker.prepare.remote(model, prompt_format) for worker in self._workers], "the agent workers' start")

    async def run_group(self, engine: EngineClient, prompt: Prompt, group: int, plan: GenerationPlan) -> list[Session]:
        worker = self._workers[group % len(self._workers)]
        sessions: list[Session] = await worker.run_group.remote(engine, prompt, group, plan)
        return sessions

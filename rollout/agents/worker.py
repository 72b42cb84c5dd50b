"""An agent process.

Sessions run on an event loop of their own. The gateway and the driver's questions are answered on another, which goes
on when an agent blocks the first.
"""

import asyncio
import contextlib
import contextvars
import copy
import dataclasses
import threading
import time
import uuid
import weakref
from collections.abc import Coroutine
from dataclasses import dataclass, field
from typing import Any, TypeVar

import ray

from configs.errors import LockstepError
from configs.schema import Config, PolicyModelConfig, SandboxFusionConfig
from configs.secrets import masker, secret_values, watch
from configs.sections import AGENT
from rollout.agents.catalog import SINGLE_TURN, Catalog, CatalogSource
from rollout.agents.episode import Episode
from rollout.agents.gateway import Gateway
from rollout.agents.generation import GenerationPlan, Generator, request_seed
from rollout.agents.pausing import Gate, SessionClient
from rollout.agents.session import run_session
from rollout.engines.protocol import EngineClient
from rollout.environments.live import Environments, LiveEnvironment
from rollout.environments.remote import EnvironmentHandle
from rollout.prompts import GREEDY, PromptFormat, PromptRenderer, Row
from rollout.tools.toolbox import Toolbox
from rollout.trajectory import Head, Session, SessionId
from workers.cluster.sites import Sites
from workers.sandbox.choose import open_sandbox, require_sandbox

T = TypeVar("T")
_RUNNING: contextvars.ContextVar[SessionId | None] = contextvars.ContextVar("session", default=None)


@dataclass(frozen=True)
class WorkerSetup:
    model: PolicyModelConfig
    prompt_format: PromptFormat
    catalog: CatalogSource
    sandbox: SandboxFusionConfig
    workers: int
    sites: Sites
    run_config: Config = field(default_factory=Config)  # For users' agents to read.


@dataclass(frozen=True)
class SessionTask:
    engine: EngineClient
    row: Row
    id: SessionId
    group: int
    plan: GenerationPlan
    keeps_environment: bool = False  # For a reward function to read. The caller must then release it.
    may_be_paused: bool = False
    head: Head | None = None


class SessionRunner:
    """Runs sessions on the loop that calls it."""

    def __init__(self, setup: WorkerSetup, index: int, gateway: Gateway, actor: Any = None) -> None:
        """`actor` is the one that it runs in, through which others read its environments."""
        # It imports torch. A scoring process imports this module too, with the handle of an environment's actor.
        from workers.model.files import load_tokenizer

        self._renderer = PromptRenderer(load_tokenizer(setup.model), setup.prompt_format)
        self.catalog = Catalog(setup.catalog, setup.sites.code)
        self._config = setup.catalog.config
        self.environments = Environments(self._config.environment)
        self._actor = actor
        self._gateway = gateway
        self._run_config = setup.run_config
        self._sandbox = open_sandbox(setup.sandbox, setup.workers)
        self.gate = Gate()
        self._pausable: dict[SessionId, SessionClient] = {}
        self._slots = {}
        for name, spec in self.catalog.tools.items():
            limits = []
            if spec.max_concurrency:  # This process's share of it.
                limits.append(len(range(index, spec.max_concurrency, setup.workers)))
            if spec.needs_sandbox:
                limits.append(self._sandbox.concurrency)
            if limits:
                self._slots[name] = asyncio.Semaphore(min(limits))

    async def check_sandbox(self) -> None:
        if any(spec.needs_sandbox for spec in self.catalog.tools.values()):
            await require_sandbox(self._sandbox)

    def pause(self) -> tuple[int, dict[SessionId, int]]:
        """The requests that are still with the engine, and each session's tokens so far. From any thread."""
        self.gate.close()
        in_flight = self.gate.in_flight
        return in_flight, {session: client.tokens for session, client in self._pausable.copy().items()}

    async def run(self, task: SessionTask) -> Session:
        _RUNNING.set(task.id)
        spec = self.catalog.environment_for(task.row)
        if spec is None:
            return await self._run(task, None)
        key = uuid.uuid4().hex
        environment = self.environments.open(spec, _group_seed(task), key)
        is_kept = False
        try:
            session = await self._run(task, environment)
            is_kept = task.keeps_environment and not session.error
        finally:
            if not is_kept:
                await environment.release()
        return dataclasses.replace(session, environment=EnvironmentHandle(self._actor, key) if is_kept else None)

    async def _run(self, task: SessionTask, environment: LiveEnvironment | None) -> Session:
        name = self.catalog.name_for(task.row)
        limits = self._config.multi_turn
        if name == SINGLE_TURN:
            row = task.row
            timeout = None  # It waits only for the engine, which has limits of its own.
        else:
            row = copy.deepcopy(task.row)  # An agent may well append to its messages.
            timeout = self._config.agent.session_timeout
        specs = self.catalog.tools_for(row)
        specs = environment.bound(specs) if environment else specs
        prompt_format = self._renderer.format
        tools = Toolbox(specs, row, limits, self._slots, self._sandbox, prompt_format)
        tokenizer = self._renderer.tokenizer
        turn_limit = self._config.agent.max_turn_tokens
        client = self._client_for(task, name == SINGLE_TURN)
        generator = Generator(
            client, tokenizer, task.plan, task.id, task.group, name != SINGLE_TURN, turn_limit, prompt_format
        )
        episode = Episode(row, task.id, tools, limits, self._renderer, generator, self._gateway.open, self._run_config)
        episode.live_environment = environment
        try:
            session = await run_session(self.catalog.agents[name], episode, timeout, client.gate.clock)
        finally:
            self._gateway.close(episode)
            self._pausable.pop(task.id, None)
        versions = (min(client.versions), max(client.versions)) if client.versions else None
        return _masked(dataclasses.replace(session, weight_versions=versions, drafts=client.drafts, head=client.head))

    def _client_for(self, task: SessionTask, is_single_turn: bool) -> SessionClient:
        records = task.plan.records_versions
        gate = self.gate if task.may_be_paused else Gate()
        version = task.plan.step - 1 if records else None
        client = SessionClient(task.engine, gate, version, task.head, keeps_head=records and is_single_turn)
        if task.may_be_paused:
            self._pausable[task.id] = client
        return client


def _group_seed(task: SessionTask) -> int:
    """A baseline must meet the task that its group met. NumPy takes no more than 32 bits."""
    return request_seed(task.plan.seed, SessionId(task.id.uid.removeprefix(GREEDY), -1)) % 2**32


def _masked(session: Session) -> Session:
    """Here, since the driver may not know this node's credentials."""
    mask = masker()
    trajectories = [
        dataclasses.replace(each, metadata=mask.throughout(each.metadata, mask.in_input))
        for each in session.trajectories
    ]
    metadata = mask.throughout(session.metadata, mask.in_input)
    error = session.error and mask.in_log(session.error)
    return dataclasses.replace(session, trajectories=trajectories, metadata=metadata, error=error)


class AgentWorker:
    async def prepare(self, setup: WorkerSetup, index: int) -> None:
        watch(secret_values(setup.run_config))
        setup.sites.settle_in()
        self._loop = asyncio.new_event_loop()
        self._last_beat = time.monotonic()
        self._owners: weakref.WeakKeyDictionary[asyncio.Task[Any], SessionId | None] = weakref.WeakKeyDictionary()
        self._loop.set_task_factory(self._make_task)
        self._loop.call_soon(self._beat)
        threading.Thread(target=self._loop.run_forever, name="sessions", daemon=True).start()
        gateway = Gateway()
        host = setup.catalog.config.agent.gateway_host
        self._runner = SessionRunner(setup, index, gateway, ray.get_runtime_context().current_actor)
        self._unfinished = 0
        await self._runner.check_sandbox()
        if self._runner.catalog.has_custom_agents:  # Only users' agents can want it.
            address = ray.util.get_node_ip_address() if host in ("0.0.0.0", "::") else host
            try:
                await gateway.start(host, address)
            except OSError as error:
                raise LockstepError(f"{AGENT}.gateway_host: cannot listen on {host}. {error.strerror}.") from None

    async def run(self, task: SessionTask) -> Session:
        return await self._on_sessions_loop(self._counted(task))

    async def pause(self) -> tuple[int, dict[SessionId, int]]:
        return self._runner.pause()

    async def resume(self, weight_version: int) -> None:
        self._runner.gate.open(weight_version)

    async def read_environment(self, key: str, request: bytes) -> bytes | None:
        return await self._on_sessions_loop(self._runner.environments.read(key, request))

    async def await_in_environment(self, key: str, number: int) -> bytes | None:
        return await self._on_sessions_loop(self._runner.environments.read_awaited(key, number))

    async def release_environments(self, keys: list[str]) -> None:
        await self._on_sessions_loop(self._runner.environments.release(keys))

    async def blocker(self, seconds: float) -> tuple[bool, SessionId | None]:
        """Whether the sessions' loop has stood still for this long, and which session is running on it."""
        task = asyncio.current_task(self._loop)
        return time.monotonic() - self._last_beat > seconds, self._owners.get(task) if task else None

    async def drain(self, seconds: float) -> None:
        """Gives cancelled sessions the time to release their tools, and releases the environments that are left."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._unfinished:
                    await asyncio.sleep(0.05)
                await self.release_environments(list(self._runner.environments.live))

    async def _on_sessions_loop(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coroutine, self._loop))

    async def _counted(self, task: SessionTask) -> Session:
        self._unfinished += 1
        try:
            return await self._runner.run(task)
        finally:
            self._unfinished -= 1

    def _beat(self) -> None:
        self._last_beat = time.monotonic()
        self._loop.call_later(0.5, self._beat)

    def _make_task(self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> "asyncio.Task[Any]":
        task: asyncio.Task[Any] = asyncio.Task(coroutine, loop=loop, **options)
        self._owners[task] = _RUNNING.get()
        return task

"""What the factory asks of a kind of engine."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from configs.errors import Findings
from configs.roles import EngineSpec, RoleSpec
from rollout.engines.log_prob_check import Probe
from rollout.engines.protocol import Engine, FrozenEngine, Task
from workers.cluster.pool import Pool
from workers.model.vision.tokens import PictureTokens
from workers.roles.roster import Roles

# Ties the policy's engine to the actor, once the roles have loaded. The two are compared on the probe.
Connect = Callable[[Roles, Probe], Engine]


@dataclass(frozen=True)
class ServedModel:
    role: RoleSpec
    task: Task
    context_length: int
    vocabulary_size: int
    pictures: PictureTokens | None = None  # None if it is given no images.

    @property
    def engine(self) -> EngineSpec:
        assert self.role.engine, f"the {self.role.name} has no engine"
        return self.role.engine

    @property
    def is_colocated(self) -> bool:
        return self.engine.pool is None


class Backend(Protocol):
    """`logs` is a folder of the engine's own, and `stack` takes whatever must be stopped when the run ends."""

    def check(
        self, engine: EngineSpec, device_type: str, devices_per_node: int, is_here: bool, findings: Findings
    ) -> None:
        """For the dry run. `is_here` says whether those devices are on this machine."""

    def start_policy(self, model: ServedModel, pool: Pool, logs: Path, stack: contextlib.ExitStack) -> Connect:
        """Does what must come before the roles load, and leaves a shared pool's memory free for them."""

    def start_frozen(self, model: ServedModel, pool: Pool, logs: Path, stack: contextlib.ExitStack) -> FrozenEngine: ...

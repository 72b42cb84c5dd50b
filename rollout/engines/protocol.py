"""What the agent loop and the trainer need from an inference engine."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Literal, Protocol

from rollout.engines.occupancy import Occupancy
from workers.decoding.requests import Generation, Request

Task = Literal["policy", "classifier", "generator"]  # The last two are frozen.


class EngineClient(Protocol):
    """Tokens in, tokens out. It is pickled and sent to an agent worker."""

    async def generate(self, request: Request) -> Generation: ...


class Engine(Protocol):
    """The driver's handle on the policy's engine."""

    occupancy: Occupancy

    def lease(self, group: int, samples: int) -> AbstractAsyncContextManager[EngineClient]:
        """A replica for one prompt's sessions. They keep it for all their turns, which share its prefix cache."""

    def sync_weights(self) -> None:
        """Wakes the engine with the actor's current weights."""

    def wake(self) -> None:
        """Undoes `sleep`, when the actor has not changed since. It does nothing if the engine is awake."""

    def expect(self, groups: int, samples: int) -> None:
        """Announces a batch of `groups x samples` requests, which an engine may wait for so as to be repeatable."""

    def abort(self) -> None:
        """Ends the running requests. Each keeps the tokens that it has."""

    def sleep(self) -> None:
        """Frees the engine's memory for training."""


class ClassifierClient(Protocol):
    async def classify(self, ids: list[int]) -> list[float]:
        """The head's raw outputs, one per label."""


@dataclass(frozen=True)
class FrozenEngine:
    """The driver's handle on the replicas of a model that never changes."""

    clients: Sequence[EngineClient] | Sequence[ClassifierClient]  # By the model's task.
    capacity: int  # Requests that one client takes at once.
    watches_progress: bool  # Whether it restarts a replica that is stuck, so that a request needs no time limit.
    wake: Callable[[], object]
    sleep: Callable[[], object]

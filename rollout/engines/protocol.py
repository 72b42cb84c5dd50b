"""What the agent loop and the trainer need from an inference engine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from workers.decoding.requests import Ending, Generation, Request, Round
from workers.media.refs import Media
from workers.tokens.arrays import Floats, Ints

Task = Literal["policy", "classifier", "generator", "teacher"]  # All but the first are frozen.
OnTokens = Callable[[list[int]], None]


class EngineClient(Protocol):
    """Tokens in, tokens out. It is pickled and sent to an agent worker."""

    async def generate(self, request: Request) -> Generation: ...

    async def stream(self, request: Request, on_tokens: OnTokens) -> Generation:
        """`generate`, which also hands over each token soon after it is drawn. Only the gateway's streams call it.

        If a server is lost meanwhile, the request starts again, and the result may differ from what was handed over.
        """


class Rounds(Protocol):
    """Decodes a given number of steps at a time, so that what shares a pass does not depend on the clock."""

    @property
    def clients(self) -> Sequence[EngineClient]:
        """One for each replica. Their requests wait for a round. Each has its own `group` and `sample`."""

    async def run(self, rounds: Sequence[Round]) -> list[Ending]:
        """One on each replica."""

    async def end(self) -> None:
        """Each unfinished request ends with the tokens that it has."""


class Engine(Protocol):
    """The driver's handle on the policy's engine."""

    @property
    def clients(self) -> Sequence[EngineClient]:
        """One for each replica. A session keeps its own for all its turns, which share a prefix cache."""

    @property
    def capacity(self) -> int:
        """The requests that one replica decodes at once."""

    @property
    def rounds(self) -> Rounds | None: ...

    def sync_weights(self) -> None:
        """Wakes the engine with the actor's current weights."""

    def wake(self) -> None:
        """Undoes `sleep`, when the actor has not changed since. It does nothing if the engine is awake."""

    def count_steps(self) -> int | None:
        """The decoding steps of the busiest replica since the last call. None if it does not know."""

    def abort(self) -> None:
        """Ends the running requests. Each keeps the tokens that it has."""

    def sleep(self) -> None:
        """Frees the engine's memory for training."""


class ClassifierClient(Protocol):
    async def classify(self, ids: list[int]) -> list[float]:
        """The head's raw outputs, one per label."""


class ScoreRequest(NamedTuple):
    ids: list[int]
    positions: list[int]  # Of the tokens to score, in order.
    top_k: int
    media: Media


class Scores(NamedTuple):
    """Each has an entry for each position."""

    log_probs: Floats
    top_ids: Ints
    top_log_probs: Floats


class ScoringClient(Protocol):
    async def score(self, request: ScoreRequest) -> Scores:
        """At temperature 1."""


@dataclass(frozen=True)
class FrozenEngine:
    """The driver's handle on the replicas of a model that never changes."""

    clients: Sequence[EngineClient] | Sequence[ClassifierClient] | Sequence[ScoringClient]  # By the model's task.
    capacity: int  # Requests that one client takes at once.
    watches_progress: bool  # Whether it restarts a replica that is stuck, so that a request needs no time limit.
    wake: Callable[[], object]
    sleep: Callable[[], object]

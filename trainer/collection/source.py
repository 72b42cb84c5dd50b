"""Where a step's batch comes from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from trainer.collection.ledger.entries import Ledger
from trainer.collection.scored import ScoredSession
from trainer.collection.unfinished import UnfinishedGroup
from trainer.data.stream import DataPosition
from trainer.step_log import StepLog


@dataclass(frozen=True)
class Batch:
    sessions: list[ScoredSession]  # Those of one group are adjacent.
    log: StepLog


@dataclass(frozen=True)
class SourceState:
    """What a checkpoint holds of a source."""

    data: DataPosition = field(default_factory=DataPosition)
    batch_policy: Mapping[str, Any] = field(default_factory=dict)  # Plain JSON values.
    unfinished: Sequence[UnfinishedGroup] = ()
    ledger: Ledger | None = None  # The live one, which is too large to copy at each step.


class BatchSource(Protocol):
    @property
    def state(self) -> SourceState:
        """As it is after the latest batch."""

    def next_batch(self, step: int) -> Batch:
        """It leaves the trainer's devices free for the update."""

    def follow_actor(self, step: int) -> StepLog:
        """Called before the first batch, and whenever the actor's weights have changed."""

    def validate(self, step: int) -> Batch: ...

    def abort(self) -> None:
        """Ends the work that an error or a stop has left running."""

    def free_devices(self) -> None:
        """Leaves the trainer's devices their memory, so that a checkpoint can be saved."""

    def abandon(self) -> None:
        """Makes the current call, and any later one, raise KeyboardInterrupt. A signal handler may call it."""

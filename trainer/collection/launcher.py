"""A batch policy's handle on one step."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from rollout.prompts import Row
from trainer.collection.groups import Groups
from trainer.collection.launched import Launch
from trainer.collection.ledger.entries import Draw, Ledger
from trainer.collection.scored import Group
from trainer.data.stream import PromptStream, as_prompts
from workers.tokens.arrays import Ints


@dataclass
class StepLauncher:
    """`policies.Launcher` says what its parts mean."""

    step: int
    stream: PromptStream
    ledger: Ledger
    groups: Groups
    total_epochs: int | None
    filter_metric: str | None
    draws: list[Draw] = field(default_factory=list)  # Of the groups that were taken.
    _launched: int = 0

    @property
    def epoch_size(self) -> int:
        return len(self.stream)

    @property
    def is_last_epoch(self) -> bool:
        return self.total_epochs is not None and self.stream.position.epoch + 1 >= self.total_epochs

    @property
    def deferred(self) -> int:
        return len(self.stream.position.deferred)

    @property
    def ages(self) -> list[int]:
        return [self.step - launch.first_step + 1 for launch in self.groups.unfinished]

    def draw(self, count: int) -> list[Row]:
        return self.stream.draw(count)

    def left_in_epoch(self, size: int) -> int:
        return self.stream.left_in_epoch(size, len(self.groups))

    def begin_epoch(self) -> None:
        self.stream.begin_epoch()

    def defer(self, rows: Sequence[Row]) -> None:
        self.stream.defer([place for place in map(self.ledger.place_of, rows) if place is not None])

    def recall(self, count: int) -> list[Row]:
        return self.stream.recall(count)

    def places_in(self, file: int) -> Ints:
        return self.stream.places_in(file)

    def launch(self, rows: Sequence[Row]) -> None:
        prompts = as_prompts(rows, str(self.step), self._launched)
        self.groups.launch([Launch(prompt, self.step, self.ledger.last_length(prompt.row)) for prompt in prompts])
        self._launched += len(rows)

    def take(self, count: int, oldest: int = 0) -> list[Group]:
        groups = self.groups.take(count, oldest)
        self.draws += [Draw.of(group, self.filter_metric) for group in groups]
        return groups

    def cancel(self, oldest: int | None = None) -> list[Row]:
        return self.groups.cancel(oldest)

"""One session on its way to a reward."""

from dataclasses import dataclass, field

from configs.components import Component
from reward.score import Outcome, Sample
from rollout.prompts import Row
from rollout.trajectory import Session


@dataclass(frozen=True)
class RunLength:
    last_step: int = 1
    steps_per_epoch: int = 1


@dataclass(frozen=True)
class Moment:
    """When in a run a session is played. A validation has the number of the step before it."""

    step: int
    validating: bool
    length: RunLength = RunLength()
    has_token_ids: bool = True  # A session that is read from a dump may know only how many it had.


@dataclass
class Scoring:
    row: Row
    session: Session
    sample: Sample
    moment: Moment
    components: list[Component]
    outcomes: dict[int, Outcome] = field(default_factory=dict)  # By place in `components`.

    @property
    def is_complete(self) -> bool:
        return len(self.outcomes) == len(self.components)

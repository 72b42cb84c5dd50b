"""What collection gives to the rest of a step."""

import math
from dataclasses import dataclass

from reward.score import Score
from rollout.prompts import Row
from rollout.trajectory import Session


@dataclass(frozen=True)
class ScoredSession:
    row: Row
    session: Session
    score: Score
    greedy_score: float = math.nan  # For remax: that of the prompt's greedy response.


Group = list[ScoredSession]  # One prompt's sessions, in the order of their ids.

"""The benchmark's reward and agents."""

import math
import random
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rollout.agents import Episode

TURNS = 4
TURN_TOKENS = 32
FEEDBACK = (
    "\nThat is not finished yet. Read the question again, check each step of your working so far, write down which "
    "numbers you have already used and which are still left, and then go on from where you stopped.\n"
)


def compute_score(solution_str: str, **others: Any) -> float:
    return sum(map(str.isdigit, solution_str)) / max(len(solution_str), 1)


async def scripted_turns(episode: "Episode") -> None:
    """Each turn is an output of its own, whose prompt is all that came before."""
    trajectory = episode.conversation().trajectory
    feedback = episode.tokenizer.encode(FEEDBACK, add_special_tokens=False)
    for _ in range(TURNS):
        await episode.generate(trajectory, max_tokens=TURN_TOKENS)
        trajectory = type(trajectory)([*trajectory.ids, *feedback])


def tail_length(prompt: str, sample: int, limit: int) -> int:
    """Log-normal, with a median of an eighth of the limit."""
    drawn = random.Random(f"{prompt}/{sample}").lognormvariate(math.log(limit / 8), 1)
    return max(1, min(limit, round(drawn)))


async def long_tailed(episode: "Episode") -> None:
    limit = episode.config.data.max_response_length
    await episode.conversation().reply(max_tokens=tail_length(episode.row.origin, episode.id.session_id, limit))

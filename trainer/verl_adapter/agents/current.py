"""The session that is running. verl's classes have no argument that could carry it."""

from contextvars import ContextVar

from configs.errors import LockstepError
from rollout.agents.episode import Episode

EPISODE: ContextVar[Episode] = ContextVar("episode")


def current_episode() -> Episode:
    episode = EPISODE.get(None)
    if episode is None:
        raise LockstepError(
            "This works only in an agent loop that Lockstep runs. Name the loop's class in "
            "actor_rollout_ref.rollout.agent.agent_loop_config_path."
        )
    return episode

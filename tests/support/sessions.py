"""Hand-made sessions and configs."""

from configs.compose import load_config
from reward.score import Score
from rollout.prompts import Row
from rollout.trajectory import Session, SessionId, Trajectory
from trainer.collection.scored import ScoredSession


def scored(
    uid, index, score, responses=((5, 6),), prompt=(2, 7, 8), extras=None, source="toy", masks=None, metadata=None
):
    trajectories = [
        Trajectory(list(prompt), list(response), masks[number] if masks else None)
        for number, response in enumerate(responses)
    ]
    row = Row(f"file, line {uid}", [], source, "truth", {})
    return ScoredSession(row, Session(SessionId(uid, index), trajectories, metadata), Score(score, extras or {}))


def whole_key(key):
    """`actor.`, `rollout.`, `ref.` and `model.` are short for the same under `actor_rollout_ref.`."""
    return f"actor_rollout_ref.{key}" if key.startswith(("actor.", "rollout.", "ref.", "model.")) else key


def overrides(settings):
    return [f"{whole_key(key)}={'null' if value is None else value}" for key, value in settings.items()]


def config_with(settings):
    return load_config(overrides(settings))

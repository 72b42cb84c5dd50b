"""Whether a group's sessions differ in score. DAPO's refill and the ledger must agree on it."""

from configs.errors import LockstepError
from reward.score import Score
from trainer.collection.scored import Group, ScoredSession


def is_informative(group: Group, metric: str | None) -> bool:
    """Only sessions that would train count, and one whose scoring failed says nothing about the prompt."""
    usable = [scored for scored in group if _is_usable(scored)]
    values = {repr(_metric(scored.score, metric, scored.row.origin)) for scored in usable}
    return len(values) > 1 or len(group) == len(usable) == 1


def _is_usable(scored: ScoredSession) -> bool:
    has_action = any(any(trajectory.loss_mask) for trajectory in scored.session.trajectories)
    return has_action and not scored.score.dropped and not scored.score.error


def _metric(score: Score, name: str | None, origin: str) -> object:
    """Adding 0.0 makes -0.0 equal to 0.0 in a `repr`."""
    if name in score.extras:
        value = score.extras[name]
        return float(value) + 0.0 if isinstance(value, int | float) else value
    if name in ("acc", "score") and "score" not in score.extras:  # A plain number stands for both.
        return round(score.value + score.penalty, 12) + 0.0
    if name in (None, "seq_reward", "seq_final_reward"):
        return score.value + 0.0
    raise LockstepError(
        f"{origin}: algorithm.filter_groups.metric is {name!r}, but the reward has only "
        f"{['seq_reward', *score.extras]}. Choose one."
    )

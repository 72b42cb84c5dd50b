"""A training step's metrics, under verl's names. A statistic of nothing is left out, and is never NaN."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from rollout.metadata import turns_of
from rollout.trajectory import ToolUse
from trainer.collection.metrics.endings import ending_metrics
from trainer.collection.scored import ScoredSession
from trainer.step_log import Metrics, spread


def session_metrics(sessions: Sequence[ScoredSession], prompt_limit: int, response_limit: int) -> Metrics:
    trajectories = [trajectory for scored in sessions for trajectory in scored.session.trajectories]
    prompts = np.array([len(trajectory.prompt_ids) for trajectory in trajectories if trajectory.prompt_ids])
    responses = np.array([len(trajectory.response_ids) for trajectory in trajectories])
    metrics = {
        "response/aborted_ratio": (responses == 0).mean(),
        "rollout/outputs_per_session": len(trajectories) / len(sessions),
        "perf/total_num_tokens": int(prompts.sum() + responses.sum()),
    }
    metrics |= spread("training/num_turns", [scored.session.num_turns for scored in sessions])
    for name, lengths, limit in [
        ("prompt_length", prompts, prompt_limit),
        ("response_length", responses, response_limit),
        ("response_length_non_aborted", responses[responses > 0], response_limit),
    ]:
        if len(lengths):
            metrics |= spread(name, lengths)
            metrics[f"{name}/clip_ratio"] = (lengths >= limit).mean()
    metrics |= extra_means(sessions)
    metrics |= uniform_group_ratio(sessions, "reward/")
    return metrics | outcome_metrics(sessions, "rollout/", "reward/")


def extra_means(sessions: Sequence[ScoredSession], only: Collection[str] | None = None) -> Metrics:
    extras = defaultdict(list)
    for scored in sessions:
        for key, value in scored.score.extras.items():
            if isinstance(value, int | float) and (only is None or key in only):
                extras[key].append(value)
    return {f"reward_extra/{key}/mean": float(np.mean(values)) for key, values in extras.items()}


def uniform_group_ratio(sessions: Sequence[ScoredSession], prefix: str) -> Metrics:
    groups: dict[str, list[float]] = defaultdict(list)
    for scored in sessions:
        if not scored.score.dropped:
            groups[scored.session.id.uid].append(scored.score.value)
    is_uniform = [len(set(scores)) == 1 for scores in groups.values() if len(scores) > 1]
    if not is_uniform:
        return {}
    return {f"{prefix}uniform_group_ratio": float(np.mean(is_uniform))}


def outcome_metrics(sessions: Sequence[ScoredSession], prefix: str, reward_prefix: str) -> Metrics:
    """How the sessions and their scoring ended."""
    metrics = ending_metrics(prefix, [scored.session.metadata for scored in sessions])
    for name, count in [
        (f"{prefix}failed", sum(scored.session.error is not None for scored in sessions)),
        (f"{reward_prefix}failed", sum(scored.score.error is not None for scored in sessions)),
        (f"{reward_prefix}truncated", sum(scored.score.truncated for scored in sessions)),
    ]:
        metrics |= _count_and_ratio(name, count, len(sessions))
    if count := sum(not scored.score.applies for scored in sessions):
        metrics |= _count_and_ratio(f"{reward_prefix}not_applicable", count, len(sessions))
    if count := sum(scored.session.cut_turns for scored in sessions):
        turns = sum(turns_of(scored.session.metadata) for scored in sessions)
        metrics |= _count_and_ratio(f"{prefix}cut_turns", count, max(turns, count))  # An agent may count its own turns.
    use = ToolUse()
    for scored in sessions:
        use = sum(scored.session.tool_use.values(), use)
    if use.calls:
        for name, count in [(f"{prefix}tool_calls/failed", use.faults), (f"{prefix}tool_calls/cut", use.cuts)]:
            metrics |= _count_and_ratio(name, count, use.calls)
    return metrics


def _count_and_ratio(name: str, count: int, total: int) -> Metrics:
    return {f"{name}/count": count, f"{name}/ratio": count / total}

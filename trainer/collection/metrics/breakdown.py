"""A training step's metrics by data source and by tool. Each name is a column in every tracker, so they are bounded."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from rollout.trajectory import CallRecord
from trainer.collection.metrics.sessions import extra_means, uniform_group_ratio
from trainer.collection.scored import ScoredSession
from trainer.step_log import Metrics, spread

_MAX_NAMES = 32
_MAX_EXTRAS = 8  # Per data source.
_OTHER = "_other"
_UNKNOWN_TOOL = "_unknown"


def commonest(names: Iterable[str], limit: int = _MAX_NAMES) -> set[str]:
    counts = Counter(names)
    return set(sorted(counts, key=lambda name: (-counts[name], name))[:limit])


def source_metrics(sessions: Sequence[ScoredSession], named: Collection[str], response_limit: int) -> Metrics:
    """`named` are the sources that have metrics of their own. They are the same in every step of a run."""
    by_source = defaultdict(list)
    for scored in sessions:
        source = scored.row.data_source
        by_source[source if source in named else _OTHER].append(scored)
    metrics = Metrics()
    for source in sorted(by_source):
        own = _of_one_source(by_source[source], response_limit)
        metrics |= {f"data_source/{source}/{name}": value for name, value in own.items()}
    return metrics


def _of_one_source(sessions: Sequence[ScoredSession], response_limit: int) -> Metrics:
    lengths = np.array([len(output.response_ids) for scored in sessions for output in scored.session.trajectories])
    metrics: Metrics = {
        "sessions": len(sessions),
        **spread("score", [scored.score.value for scored in sessions if _is_trained_on(scored)]),
        "response_length/mean": lengths.mean(),
        "response_length/clip_ratio": (lengths >= response_limit).mean(),
        "num_turns/mean": float(np.mean([scored.session.num_turns for scored in sessions])),
        "failed/ratio": float(np.mean([scored.session.error is not None for scored in sessions])),
        "reward_failed/ratio": float(np.mean([scored.score.error is not None for scored in sessions])),
    }
    metrics |= uniform_group_ratio(sessions, prefix="")
    shown = commonest((key for scored in sessions for key in _numeric_extras(scored)), _MAX_EXTRAS) | {"acc"}
    return metrics | extra_means(sessions, shown)


def _is_trained_on(scored: ScoredSession) -> bool:
    """As `critic/score` counts them."""
    return not scored.score.dropped and any(any(output.loss_mask) for output in scored.session.trajectories)


def _numeric_extras(scored: ScoredSession) -> list[str]:
    return [key for key, value in scored.score.extras.items() if key != "score" and isinstance(value, int | float)]


def tool_metrics(sessions: Sequence[ScoredSession]) -> Metrics:
    """A name that the model made up is none, so the run's code bounds the names too."""
    named = commonest(call.name for scored in sessions for call in scored.session.tool_calls)
    calls: dict[str, list[CallRecord]] = defaultdict(list)
    callers: Counter[str] = Counter()
    for scored in sessions:
        names = [_tool_name(call, named) for call in scored.session.tool_calls]
        callers.update(set(names))
        for name, call in zip(names, scored.session.tool_calls, strict=True):
            calls[name].append(call)
    metrics = Metrics()
    for name, own in sorted(calls.items()):
        metrics |= {
            f"tool/{name}/calls": len(own),
            f"tool/{name}/calls_per_session": len(own) / len(sessions),
            f"tool/{name}/session_ratio": callers[name] / len(sessions),
            f"tool/{name}/failed/ratio": sum(call.failed for call in own) / len(own),
            f"timing_per_call_s/{name}": sum(call.seconds for call in own) / len(own),
        }
    return metrics


def _tool_name(call: CallRecord, named: Collection[str]) -> str:
    if not call.name:
        return _UNKNOWN_TOOL
    return call.name if call.name in named else _OTHER

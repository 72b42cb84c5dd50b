"""How fast a step ran, and how near its devices' limit."""

from collections.abc import Sequence

from trainer.collection.scored import ScoredSession
from trainer.step_log import Metrics, StepLog

_MFU_NAMES = {"update_actor": "actor", "update_critic": "critic"}  # As in verl.


def speed_metrics(log: StepLog, sessions: Sequence[ScoredSession], devices: int) -> Metrics:
    generated = 0
    total = 0
    for scored in sessions:
        for trajectory in scored.session.trajectories:
            generated += len(trajectory.response_ids)
            total += len(trajectory.prompt_ids) + len(trajectory.response_ids)
    step_seconds = log.metrics["timing_s/step"]
    metrics = {"perf/time_per_step": step_seconds, "perf/throughput": total / step_seconds / devices}
    # With no response tokens no phase has read anything, not even the prompts.
    read = total if generated else 0
    for phase in ("gen", "ref", "teacher", "values", "adv", "update_critic", "update_actor"):
        seconds = log.metrics.get(f"timing_s/{phase}")
        if seconds is None:
            continue
        tokens = generated if phase == "gen" else read
        metrics[f"timing_per_token_ms/{phase}"] = seconds * 1000 / tokens if tokens else 0.0
        if phase in log.work and seconds:
            flops, rate = log.work[phase]
            metrics[f"perf/tokens_per_second/{phase}"] = tokens / seconds
            metrics[f"perf/tflop/{phase}"] = flops / 1e12
            metrics[f"perf/mfu/{_MFU_NAMES.get(phase, phase)}"] = flops / seconds / rate
    return metrics

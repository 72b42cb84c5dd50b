"""How fast a step ran, and how near its devices' limit."""

from collections.abc import Sequence

from trainer.collection.collect import ScoredSession
from trainer.step_log import Metrics, StepLog

_MFU_NAMES = {"update_actor": "actor", "update_critic": "critic"}  # As in verl.


def speed_metrics(log: StepLog, sessions: Sequence[ScoredSession], devices: int) -> Metrics:
    trajectories = [trajectory for scored in sessions for trajectory in scored.session.trajectories]
    generated = sum(len(trajectory.response_ids) for trajectory in trajectories)
    total = generated + sum(len(trajectory.prompt_ids) for trajectory in trajectories)
    timings = log.metrics
    metrics = {
        "perf/time_per_step": timings["timing_s/step"],
        "perf/throughput": total / timings["timing_s/step"] / devices,
    }
    for phase in ("gen", "ref", "values", "adv", "update_critic", "update_actor"):
        if (seconds := timings.get(f"timing_s/{phase}")) is None:
            continue
        # With no response tokens no phase has read anything, not even the prompts.
        tokens = generated if phase == "gen" or not generated else total
        metrics[f"timing_per_token_ms/{phase}"] = seconds * 1000 / tokens if tokens else 0.0
        if phase in log.work and seconds:
            flops, rate = log.work[phase]
            metrics[f"perf/tokens_per_second/{phase}"] = tokens / seconds
            metrics[f"perf/tflop/{phase}"] = flops / 1e12
            metrics[f"perf/mfu/{_MFU_NAMES.get(phase, phase)}"] = flops / seconds / rate
    if seconds := timings.get("timing_s/gen"):
        metrics["perf/replica_idle_ratio"] = max(0.0, 1 - log.replicas_busy_seconds / seconds)
    return metrics

"""Made-up runs that learn from dialogues or from a teacher."""

import json

from tests.support.runs import metrics_at, write_ledger, write_metrics, write_run

_DEFAULTS = {
    "actor_rollout_ref": {"model": {"path": "tiny"}, "rollout": {"name": "embedded"}},
    "algorithm": {"adv_estimator": "gae"},
}


def _write(folder, config, by_step):
    description = json.loads((write_run(folder, 0) / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(description | {"config": _DEFAULTS | config}))
    return write_metrics(folder, by_step)


def write_supervised_run(folder, steps=12):
    """Its validation loss is lowest at step 8."""
    by_step = {0: {}}
    for step in range(1, steps + 1):
        by_step[step] = {"train/loss": 3 / step, "train/grad_norm": 2, "train/lr": 1e-4, "train/global_tokens": 900}
        by_step[step] |= {"timing_s/step": 2, "timing_s/update_actor": 1.5, "perf/throughput": 450}
        by_step[step] |= {"training/global_step": step, "training/epoch": 0}
    for step in range(0, steps + 1, 4):
        by_step[step]["val/loss"] = 1 + abs(step - 8) / 4
    return _write(folder, {}, by_step)


def distillation_config(enabled=True, use_task_rewards=False):
    return {"distillation": {"enabled": enabled, "distillation_loss": {"use_task_rewards": use_task_rewards}}}


def distillation_metrics(step, score=0):
    """All responses have that score."""
    metrics = {name: value for name, value in metrics_at(step).items() if not name.startswith("reward_extra/")}
    metrics |= {f"critic/score/{name}": score for name in ("mean", "max", "min")}
    metrics |= {f"data_source/{source}/score/mean": score for source in "ab"}
    metrics |= {"reward/uniform_group_ratio": 1, "ledger/never_solved": step, "training/no_gradient_token_ratio": 1}
    metrics |= {"training/generated_tokens": 50, "training/tokens_with_gradient": 0, "timing_s/teacher": 0.5}
    metrics |= {f"distillation/{name}": 1 / step for name in ("loss", "loss_min", "loss_max", "abs_loss", "reverse_kl")}
    return metrics | {f"distillation/{name}": 0.9 for name in ("student_mass", "teacher_mass", "overlap_ratio")}


def write_distillation_run(folder, score=0, accuracy=0, **settings):
    by_step = {0: {}} | {step: distillation_metrics(step, score) for step in range(1, 5)}
    for step, kl in [(0, 0.9), (4, 0.3)]:
        by_step[step] |= {"val-core/a/b/reverse_kl/mean@2": kl, "val-core/a/b/acc/mean@2": accuracy}
        by_step[step]["val-aux/a/b/reward/mean@2"] = accuracy
    return write_ledger(_write(folder, distillation_config(**settings), by_step), {"a": {"prompt": [[score] * 2]}})

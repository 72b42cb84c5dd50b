"""Run folders with made-up metrics and dumps, for the report."""

import json
import random

HOSTILE = '</script><img src="http://127.0.0.1:9/" onerror="document.title=1"><!-- {{DATA}} <b>%{x}</b>'


def metrics_at(step, **changes):
    draws = random.Random(step)
    metrics = {"training/global_step": step, "timing_s/step": 3.0, "timing_s/gen": 1 + draws.random()}
    metrics |= {"timing_s/update_actor": 1.0, "perf/shared_token_ratio": 0.4, "actor/entropy": 1 + draws.random()}
    metrics |= {"critic/score/mean": draws.random(), "critic/score/max": 1, "critic/score/min": 0}
    metrics |= {"critic/returns/max": 1, "critic/returns/min": 0, "critic/vf_explained_var": 0.3}
    metrics |= {"response_length/mean": 50, "response_length/clip_ratio": 0.1, "rollout_corr/k3_kl": 1e-3}
    metrics |= {"rollout/stop_reason/completed/ratio": 0.9, "rollout/stop_reason/finish_length/ratio": 0.1}
    return metrics | {f"reward_extra/{HOSTILE}/mean": draws.random(), "rollout/num_turn/p50": 2} | changes


def write_run(folder, steps, prompts=2, samples=3, rate=1e-5, words=1):
    """Prompt p of each step is the same, and its sample s scores s."""
    (folder / "dumps").mkdir(parents=True)
    config = {"actor": {"lr": rate}, "name": HOSTILE}
    (folder / "run.json").write_text(json.dumps({"format_version": 1, "dumps": {"train": "dumps"}, "config": config}))
    with (folder / "metrics.jsonl").open("w") as file:
        for step in range(1, steps + 1):
            metrics = metrics_at(step, **{"response_length/clip_ratio": 0.9, f"val-core/{HOSTILE}/acc/mean@1": 0.5})
            print(json.dumps({"step": step, "data": metrics}), file=file)
            lines = [
                {"uid": f"{step}-{prompt}_{sample}_0", "input": f"prompt {prompt}", "gts": HOSTILE, "score": sample}
                | {"output": f"call RESULT {HOSTILE}" + " word" * words, "inserted_spans": [[5, 12]]}
                | {"data_source": f"source {prompt % 2}", "stop_reason": "completed" if sample else "finish_length"}
                for prompt in range(prompts)
                for sample in range(samples)
            ]
            (folder / f"dumps/{step}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder

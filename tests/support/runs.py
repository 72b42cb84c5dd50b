"""Run folders with made-up metrics and dumps, for the report."""

import dataclasses
import json
import random
import re

from rollout.prompts import Row
from tests.support.sessions import scored
from trainer.collection.ledger.entries import Draw, Ledger
from trainer.report.build import write_report
from trainer.report.samples import SampleReader
from trainer.tracking.evaluations import Change, Comparison, Difference, EvaluatedStep, Evaluation, Figure
from trainer.tracking.ledger_files import SUMMARY, summary_of

HOSTILE = '</script><img src="http://127.0.0.1:9/" onerror="document.title=1"><!-- {{DATA}} <b>%{x}</b>'


def metrics_at(step, **changes):
    draws = random.Random(step)
    metrics = {"training/global_step": step, "timing_s/step": 3.0, "timing_s/gen": 1 + draws.random()}
    metrics |= {"timing_s/update_actor": 1.0, "perf/shared_token_ratio": 0.4, "actor/entropy": 1 + draws.random()}
    metrics |= {"critic/score/mean": draws.random(), "critic/score/max": 1, "critic/score/min": 0}
    metrics |= {"critic/returns/max": 1, "critic/returns/min": 0, "critic/vf_explained_var": 0.3}
    metrics |= {"response_length/mean": 50, "response_length/clip_ratio": 0.1, "rollout_corr/k3_kl": 1e-3}
    metrics |= {"actor/moe/concentration/max": 0.4}
    metrics |= {"rollout/stop_reason/completed/ratio": 0.9, "rollout/stop_reason/finish_length/ratio": 0.1}
    return metrics | {f"reward_extra/{HOSTILE}/mean": draws.random(), "rollout/num_turn/p50": 2} | changes


def write_metrics(folder, by_step):
    lines = [json.dumps({"step": step, "data": data}) + "\n" for step, data in by_step.items()]
    (folder / "metrics.jsonl").write_text("".join(lines))
    return folder


def write_run(folder, steps, prompts=2, samples=3, rate=1e-5, words=1):
    """Prompt p of each step is the same, and its sample s scores s."""
    (folder / "dumps").mkdir(parents=True)
    config = {"actor": {"lr": rate}, "name": HOSTILE, "data": {"max_response_length": 64}}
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


def write_ledger(folder, scores_by_source):
    """For each source and prompt, the scores of its group at each step."""
    rows = []
    histories = []
    for source, prompts in scores_by_source.items():
        for prompt, history in prompts.items():
            rows.append(Row(f"line {len(rows) + 1}", [{"role": "user", "content": prompt}], source, "truth", {}))
            histories.append(history)
    ledger = Ledger(rows)
    for step in range(max(map(len, histories))):
        draws = []
        for row, history in zip(rows, histories, strict=True):
            if step < len(history):
                draws.append(Draw.of([dataclasses.replace(scored("a", 0, own), row=row) for own in history[step]]))
        ledger.record(step + 1, draws)
    (folder / SUMMARY).write_text(json.dumps(summary_of(ledger, None)))
    return folder


def write_evaluation(folder, number=1, steps=(0, 4)):
    """At step s, accuracy is s / 8. It compares its first step with its last."""
    folder.mkdir(parents=True, exist_ok=True)
    evaluated = []
    for step in steps:
        figures = [
            Figure(HOSTILE, "acc", name, 30, step / 8, step / 10, step / 8 + 0.25) for name in ("mean@2", "pass@2")
        ]
        evaluated.append(EvaluatedStep(step, f"{step}.jsonl", figures))
        line = {"uid": "val-0_0_0", "input": "held out", "output": f"answer {step}", "score": step}
        (folder / f"{step}.jsonl").write_text(json.dumps(line) + "\n")
    differences = [
        Difference(HOSTILE, "acc", "mean@2", 30, 0.5, 0.25, 0.75, before=0, after=0.5),
        Difference(HOSTILE, "acc", "pass@2", 30, 0.5, -0.25, 0.75, before=0, after=0.5),
    ]
    better = [Change(HOSTILE, "key", "line 3", HOSTILE, "truth", 0, 1)]
    comparison = Comparison(
        f"step {steps[0]}", f"step {steps[-1]}", [], differences, 15, 0, better, [], "changes.jsonl"
    )
    Evaluation(number, "run", "2026-01-02", ["test.jsonl"], "2 samples", evaluated, [comparison]).write(folder)


def data_in(page):
    return json.loads(re.search(r'application/json">([^<]*)</script>', page.read_text())[1])


def page_data(*folders):
    write_report(folders, folders[0] / "report.html", SampleReader())
    return data_in(folders[0] / "report.html")

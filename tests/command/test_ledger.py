"""The ledger and the curriculum, through the real command."""

import json
import re
import sys
from collections import Counter
from statistics import fmean

import pyarrow.parquet
import pytest

from scripts.benchmarking import curriculum, ledger
from scripts.benchmarking.__main__ import main
from tests.support.command import assert_same_bits, read_lines, read_metrics, run_warm, toy_settings
from tests.support.format_1 import FLAGS, copy_run
from trainer.tracking.ledger_files import read_summary

# Even rows always score 0. The estimator fails once: after step 4 has generated, and before any weight changes.
CODE = """
import os
import numpy as np
from trainer.learning.advantages import grpo

def compute_score(data_source, solution_str, ground_truth, extra_info):
    return float(extra_info["index"] % 2 * (sum(map(ord, solution_str)) % 7))

calls = []

def estimator(sessions, config):
    calls.append(None)
    if len(calls) == 4 and os.path.exists("fail"):
        os.remove("fail")
        raise ValueError("planned")
    return grpo(sessions, config)
"""


def table_in(folder):
    return pyarrow.parquet.read_table(folder / "ledger.parquet").to_pylist()


def settings_in(folder, model):
    folder.mkdir(exist_ok=True)
    settings = toy_settings(folder, model, rows=6)
    (folder / "my_reward.py").write_text(CODE)
    settings |= {"algorithm.adv_estimator": "my_reward.py:estimator", "algorithm.curriculum.enable": True}
    settings |= {"data.train_files": "train.jsonl", "data.train_batch_size": 2, "data.max_response_length": 6}
    return settings | {"trainer.total_epochs": 2, "trainer.save_freq": None}


def groups_in(folder, step):
    """The dump's lines, by the row's place."""
    groups = {}
    for line in read_lines(folder / f"rollouts/{step}.jsonl"):
        groups.setdefault(int(re.search(r"row (\d)", line["input"])[1]), []).append(line)
    return groups


@pytest.mark.extended
def test_a_curriculum_resumes_to_the_same_bits_from_the_checkpoint_that_an_error_saved(tiny_model, tmp_path):
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    run_warm(whole, settings_in(whole, tiny_model()))
    metrics = read_metrics(whole / "run")
    assert list(metrics) == [1, 2, 3, 4, 5, 6]
    assert [own["ledger/drawn"] for own in metrics.values()] == [2, 4, 6, 6, 6, 6]
    steps = {step: groups_in(whole, step) for step in metrics}
    assert sum(place % 2 for step in (4, 5, 6) for place in steps[step]) > 3
    for step, groups in steps.items():
        generated = wasted = varied = 0
        for lines in groups.values():
            scores = [line["score"] for line in lines]
            generated += sum(len(line["response_ids"]) for line in lines)
            wasted += sum(len(line["response_ids"]) for line in lines if line["score"] == fmean(scores))
            varied += len(set(scores)) > 1
        assert metrics[step]["training/generated_tokens"] == generated
        assert metrics[step]["training/no_gradient_token_ratio"] == pytest.approx(wasted / generated)
        assert metrics[step]["training/groups_with_gradient"] == varied
    table = table_in(whole / "run")
    assert table == table_in(whole / "run/global_step_6")
    assert {line["place"]: line["draws"] for line in table} == Counter(p for own in steps.values() for p in own)
    assert [(line["row"], line["solved"]) for line in table[::2]] == [
        (f"train.jsonl, line {line}", "never") for line in (1, 3, 5)
    ]

    summary = read_summary(whole / "run")
    [source] = summary["sources"]
    assert (summary["step"], source["counts"]["never"]) == (6, metrics[6]["ledger/never_solved"])
    assert all(line["key"] in (whole / "run/report.html").read_text() for line in table[::2])

    settings = settings_in(resumed, tiny_model())
    (resumed / "fail").touch()
    assert "planned" in run_warm(resumed, settings, check=False).output
    saved = table_in(resumed / "run/global_step_3")
    assert [line["draws"] for line in saved] == [1] * 6 and table_in(resumed / "run") == saved
    run_warm(resumed, settings)
    assert_same_bits(whole, resumed)
    assert table_in(resumed / "run") == table and read_summary(resumed / "run") == summary
    assert not (resumed / "run/global_step_3").exists()


@pytest.mark.slow
def test_dropped_groups_are_in_the_ledger_and_other_rows_inherit_only_their_own_entries(tiny_model, tmp_path):
    settings = settings_in(tmp_path, tiny_model()) | {"algorithm.filter_groups.enable": True}
    run_warm(tmp_path, settings | {"trainer.total_training_steps": 2})
    metrics, table = read_metrics(tmp_path / "run"), table_in(tmp_path / "run")
    assert sum(line["draws"] for line in table) == 2 * sum(own["train/num_gen_batches"] for own in metrics.values()) > 4
    generated = sum(own["training/generated_tokens"] for own in metrics.values())
    assert generated == pytest.approx(sum(3 * line["draws"] * line["mean_length"] for line in table))
    trained = sum(len(line["response_ids"]) for line in read_lines(tmp_path / "rollouts/1.jsonl"))
    assert 0 < metrics[1]["training/tokens_with_gradient"] <= trained < metrics[1]["training/generated_tokens"]

    rows = (tmp_path / "train.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "train.jsonl").write_text("".join(rows[:0:-1]))
    settings |= {"trainer.resume_mode": "resume_path", "trainer.resume_from_path": tmp_path / "run/global_step_2"}
    settings |= {"trainer.default_local_dir": tmp_path / "fork", "trainer.total_training_steps": 3}
    output = run_warm(tmp_path, settings | {"algorithm.filter_groups.enable": False, "trainer.save_freq": -1}).output
    kept = {line["place"]: line for line in table if line["place"]}
    assert f"keeps {len(kept)} of its {len(table)} prompts" in output and not list(tmp_path.glob("fork/global_step_*"))
    now = {5 - line["place"]: line for line in table_in(tmp_path / "fork")}
    for place, before in kept.items():
        added = place in groups_in(tmp_path, 3)
        assert (now[place]["key"], now[place]["draws"]) == (before["key"], before["draws"] + added)

    (tmp_path / "run/global_step_2/ledger.parquet").write_text("damaged")
    run_warm(tmp_path, settings, check=False).assert_refused("ledger.parquet is not as it was written")


@pytest.mark.slow
def test_a_checkpoint_of_format_1_resumes_with_an_empty_ledger(tmp_path):
    output = run_warm(copy_run(tmp_path), {"trainer.total_training_steps": 3}, *FLAGS).output
    assert "the ledger begins with step 3" in output
    assert {(line["draws"], line["last_step"]) for line in table_in(tmp_path / "run/global_step_3")} == {(1, 3)}


@pytest.mark.slow
def test_the_benchmark_of_the_curriculum_and_of_the_ledger(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(curriculum, "SEEDS", (0,))
    monkeypatch.setattr(curriculum, "MAX_TOKENS", 1)
    monkeypatch.setattr(ledger, "PROMPTS", 2000)
    monkeypatch.setenv("RAY_ADDRESS", "local")
    monkeypatch.setattr(sys, "argv", ["benchmark", "curriculum", "ledger", f"--folder={tmp_path}"])
    from trainer.run import entry

    entry._warm[0].close()  # The benchmark starts a Ray of its own.
    main()
    output = capsys.readouterr().out
    [cells] = re.findall(r"(?m)^\| Generated tokens to .*", output)
    runs = [read_metrics(folder) for folder in tmp_path.glob("curriculum-*")]
    tokens = sorted(int(number.replace(",", "")) for number in re.findall(r"([\d,]+) \(", cells))
    assert tokens == sorted(run[1]["training/generated_tokens"] for run in runs) and "| 0 of 1 |" in output
    assert all(run[0]["val-core/tables/acc/mean@1"] < 0.3 for run in runs)
    assert "| The same with the curriculum |" in output
    assert len([json.loads(line) for line in (tmp_path / "data/tables/train.jsonl").read_text().splitlines()]) == 256


@pytest.mark.parametrize("epochs", [1, 2])
def test_a_curriculum_that_would_never_act_gets_a_warning(epochs, tiny_model, tmp_path):
    settings = settings_in(tmp_path, tiny_model()) | {"trainer.total_epochs": epochs, "trainer.dry_run": True}
    assert ("ends within its first epoch" in run_warm(tmp_path, settings).output) == (epochs == 1)

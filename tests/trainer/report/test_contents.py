import json
import logging
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from configs.errors import LockstepError
from tests.support.models import tiny_tokenizer
from tests.support.runs import metrics_at, page_data, write_evaluation, write_run
from tests.support.sessions import scored
from trainer.report.excerpt import keep_excerpt
from trainer.report.live import LiveReport
from trainer.report.picking import MAX_STEPS, steps_in, thinned
from trainer.report.samples import SampleReader
from trainer.step_log import StepLog
from trainer.tracking.dumps import Dumper


def data_of(folder):
    return page_data(folder)["runs"][0]


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        ({}, None),
        ({"critic/score/max": 0}, "Every reward is equal"),
        ({"reward/uniform_group_ratio": 1}, "Every reward is equal"),
        ({"response_length/clip_ratio": 0.6}, "Most responses are truncated"),
        ({"actor/entropy": 0.05}, "Entropy is collapsing"),
        ({"rollout_corr/k3_kl": 0.1}, "The engine and the trainer disagree"),
        ({"actor/moe/concentration/max": 0.55}, None),
        ({"actor/moe/concentration/max": 0.65}, "The routers are collapsing"),
        ({"critic/vf_explained_var": -0.1}, "The critic explains nothing"),
    ],
)
def test_each_warning_is_printed_once_and_only_for_its_cause(changes, warning, tmp_path, caplog):
    live = LiveReport(write_run(tmp_path / "run", 0), {})
    with caplog.at_level(logging.WARNING, "lockstep"):
        for step in range(1, 31):
            live.log(StepLog(step, metrics_at(step, **changes if step > 5 else {})), [])
    assert [re.match(r"Step \d+: ([^.]*)", text)[1] for text in caplog.messages] == [warning] * bool(warning)


def test_a_report_that_cannot_be_written_stops_nothing(tmp_path, caplog):
    (write_run(tmp_path, 1) / "report.html").mkdir()
    LiveReport(tmp_path, {}).log(StepLog(1, metrics_at(1)), [])
    assert "The report is not up to date" in caplog.text


@given(st.sets(st.integers(0, 5000), min_size=1, max_size=300).map(sorted))
def test_thinning_keeps_the_ends_within_the_limit(steps):
    kept = thinned(steps)
    assert len(kept) <= MAX_STEPS and {steps[0], steps[-1]} <= set(kept) <= set(steps)
    assert len(steps) > MAX_STEPS or kept == steps


def test_an_excerpt_stays_small_and_has_the_best_and_the_worst_group(tmp_path):
    dumper = Dumper(tiny_tokenizer(), with_token_ids=False)
    sessions = [scored(f"{group}", 0, {17: 9.0, 23: -9.0}.get(group, 0.0)) for group in range(40)]
    for step in range(1, 101):
        keep_excerpt(dumper, tmp_path, step, sessions)
    steps = steps_in(tmp_path)
    assert (steps[0], steps[-1]) == (1, 100) and MAX_STEPS // 2 <= len(steps) <= MAX_STEPS
    groups = SampleReader().read(tmp_path, steps)[0][100].groups
    assert len(groups) <= 8 and {group[0]["score"] for group in groups} == {9, 0, -9}


def test_tool_tokens_are_set_apart(tmp_path):
    tokenizer = tiny_tokenizer()
    ids = tokenizer.convert_tokens_to_ids([*"ab", "<end>", *"xyz", *"cd", *"w"])
    sessions = [scored("a", 0, 1.0, responses=[ids], masks=[[1, 1, 1, 0, 0, 0, 1, 1, 0]])]
    Dumper(tokenizer, with_token_ids=False).write(tmp_path, 1, sessions)
    [[line]] = SampleReader().read(tmp_path, [1])[0][1].groups
    assert line["parts"] == [("ab", ""), ("xyz", "inserted"), ("cd", ""), ("w", "inserted")]


def test_broken_lines_are_counted_and_steps_of_an_earlier_run_left_out(tmp_path):
    write_run(tmp_path, 2)
    (tmp_path / "dumps/9.jsonl").write_text((tmp_path / "dumps/1.jsonl").read_text())
    with (tmp_path / "dumps/2.jsonl").open("a") as file:
        file.write('{"input": "a", "output": "b", "score": NaN}\n[]\n{"input": "cu')
    samples = data_of(tmp_path)["samples"]["train"]
    assert (list(samples["steps"]), samples["lines"], samples["unreadable"]) == (["1", "2"], 15, 2)


def test_a_folder_that_is_no_run_or_a_later_versions_is_refused(tmp_path):
    with pytest.raises(LockstepError, match=r"has no readable run\.json"):
        data_of(tmp_path)
    (tmp_path / "run.json").write_text('{"format_version": 2}')
    with pytest.raises(LockstepError, match="later version"):
        data_of(tmp_path)


def test_huge_groups_are_shortened_and_the_extremes_stay(tmp_path):
    lines = [
        {"uid": f"{group}_{session}_{index}", "input": f"{group}/{index}" * 900, "output": "x" * 9000, "score": group}
        | {"inserted_spans": [[at, at + 50] for at in range(0, 9000, 3000)]}
        for group in range(10)
        for session in range(4)
        for index in range(20)
    ]
    (tmp_path / "1.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    groups = SampleReader().read(tmp_path, [1])[0][1].groups
    assert {0, 9} <= {group[0]["score"] for group in groups} and len(json.dumps(groups)) < 400_000
    assert {line["index"] for line in groups[0]} == {0, *range(13, 20)}


def test_an_extra_of_format_1_is_not_taken_for_a_field_of_format_2(tmp_path):
    line = {"uid": "a_0_0", "input": "q", "output": "r", "score": 1, "advantage": 0.5, "last_reply": "r"}
    for version in (1, 2):
        (tmp_path / f"{version}.jsonl").write_text(json.dumps(line | {"format_version": version}))
    steps, _ = SampleReader().read(tmp_path, [1, 2])
    [[old]], [[new]] = steps[1].groups, steps[2].groups
    assert (old["advantage"], old["extras"]) == (None, {"advantage": 0.5, "last_reply": "r"})
    assert (new["advantage"], new["extras"]) == (0.5, {})


def test_a_dialogue_is_told_as_messages_with_its_calls_and_is_shortened_too(tmp_path):
    call = {"id": "a", "function": {"name": "add", "arguments": {"to": "é"}}}
    dialogues = [
        [{"role": "assistant", "content": "Only repeats the output."}],
        [
            {"role": "assistant", "content": None, "tool_calls": [call, "odd"]},
            {"role": "tool", "name": "add", "content": [{"type": "text"}]},
        ],
        [{"role": "user", "content": "x" * 9000}] * 500,
    ]
    line = {"input": "q", "output": "r", "is_final": True, "format_version": 2}
    lines = [line | {"uid": f"a_{place}_0", "messages": messages} for place, messages in enumerate(dialogues)]
    (tmp_path / "1.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    [[plain, called, long]] = SampleReader().read(tmp_path, [1])[0][1].groups
    assert plain["messages"] == [] and len(json.dumps(long)) < 20_000
    assert called["messages"] == [('→ add({"to": "é"})\n→ odd', "assistant"), ('[{"type": "text"}]', "tool add")]


def test_a_damaged_ledger_or_evaluation_costs_the_page_only_itself(tmp_path, caplog):
    write_run(tmp_path, 1)
    for number in range(1, 9):
        write_evaluation(tmp_path / f"evaluations/{number}", number)
    for name in ("ledger.json", "evaluations/8/evaluation.json"):
        (tmp_path / name).write_text("{")
    run = data_of(tmp_path)
    assert "ledger.json" in run["prompts"]["error"] and "evaluation.json" in caplog.text
    assert [shown["number"] for shown in run["evaluations"]["shown"]] == [7, 6, 5, 4, 3, 2]
    assert run["evaluations"]["left_out"] == 1 and list(run["samples"]) == ["train", "validation", "evaluation 7"]


def test_the_evaluation_of_a_plain_model_has_a_page_without_metrics(tmp_path):
    write_evaluation(write_run(tmp_path, 0), steps=[0])
    (tmp_path / "metrics.jsonl").unlink()
    run = data_of(tmp_path)
    assert run["evaluations"]["shown"][0]["rows"]["shown"] and list(run["samples"]["evaluation 1"]["steps"]) == ["0"]

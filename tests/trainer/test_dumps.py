"""A dump line can be traced to its row, and read back. `test_tracking.py` has its extras."""

import dataclasses
import json

import numpy as np
import pytest

from configs.errors import LockstepError
from reward.score import Score
from rollout.prompts import Row
from rollout.trajectory import CallRecord
from tests.support.command import read_lines
from tests.support.manual import ROOT
from tests.support.models import tiny_tokenizer
from tests.support.sessions import scored
from trainer.tracking.dumps import FIELDS, Dumper, read_sessions, rescored
from trainer.tracking.restoring import restore

KEY = "sk-9f8e7d6c5b4a39281706"
OLD_DUMP = ROOT / "tests/fixtures/format_1/rollouts/1.jsonl"


def said(role, text):
    return {"role": role, "content": text}


def group(word="x"):
    """A session of two outputs, and a dropped one. `word` is in every text that the first format lacked."""
    row = Row(
        f"{word}.jsonl, line 3", [said("user", word)], "toy", "7", {"a": word}, "me", {"b": [word]}, 0, True, word
    )
    row = dataclasses.replace(row, question=(word,), ground_truth_problem=word)
    first = scored("a", 0, 1.5, [[5, 6], [7, 20, 8]], masks=[[1, 1], [1, 0, 1]], extras={"acc": 1}, metadata={"m": 1})
    outputs = first.session.trajectories
    outputs[0].turn_rewards, outputs[0].messages = {1: 0.5}, [said("assistant", word)]
    outputs[1].messages = [said("assistant", "c"), said("tool", word), said("assistant", "d")]
    fields = {"answer": "cpd", "last_reply": word, "score": 0.25, "grade": 0.75, "messages": outputs[1].messages}
    fields |= {"prompt": [said("user", f"{word} seen")], "tool_calls": [CallRecord(word, True, 0.0)]}
    second = scored("a", 1, 0, [[]], masks=[[]], metadata={})
    return [
        dataclasses.replace(first, row=row, session=dataclasses.replace(first.session, **fields)),
        dataclasses.replace(second, row=row, score=Score(0.0, {"acc": None}, dropped=True, applies=False)),
    ]


def test_a_line_names_its_row_and_has_its_advantage_tokens_and_messages():
    advantages = {"a_0_0": np.array([1.0, 2.0]), "a_0_1": np.array([np.nan, -3.0])}
    sessions = group()
    lines = list(Dumper(tiny_tokenizer(), True, advantages=advantages).lines(4, sessions))
    assert all(line.keys() == FIELDS | {"acc"} for line in lines)
    assert {(line["row"], line["row_key"]) for line in lines} == {("x.jsonl, line 3", sessions[0].row.key)}
    names = ("advantage", "token_advantages", "prompt_tokens", "response_tokens", "sampled_tokens")
    assert [[line[name] for name in names] for line in lines] == [
        [1.5, [1, 2], 3, 2, 2],
        [-3, [None, None, -3], 3, 3, 2],
        [None, None, 3, 0, 0],
    ]
    assert [len(line["messages"]) for line in lines] == [1, 3, 0]
    assert [line["prompt"] for line in lines] == [None, [said("user", "x seen")], [said("user", "x")]]
    assert [line["row_data"] is not None for line in lines] == [False, True, False]


def test_no_new_field_shows_a_credential(monkeypatch):
    def dumped():
        return json.dumps(list(Dumper(tiny_tokenizer(), True).lines(1, group(KEY))))

    places = dumped().count(KEY)
    monkeypatch.setenv("SEARCH_API_KEY", KEY)
    assert KEY not in dumped() and dumped().count("***") == places > 10


@pytest.mark.parametrize("with_ids", [True, False])
def test_a_dump_reads_back_as_its_rows_and_sessions(with_ids, tmp_path):
    sessions = group()
    Dumper(tiny_tokenizer(), with_ids).write(tmp_path, 4, sessions)
    restored = restore(tmp_path / "4.jsonl")
    assert (restored.step, restored.has_token_ids) == (4, with_ids)
    if not with_ids:
        for each in sessions:
            for output in each.session.trajectories:
                output.prompt_ids, output.response_ids = [-1] * 3, [-1] * len(output.response_ids)
                output.response_mask = sorted(output.loss_mask)
    for ours, theirs in zip(restored.sessions, sessions, strict=True):
        assert (ours.row, ours.session, ours.score) == (theirs.row, theirs.session, theirs.score)
        assert ours.row.key == theirs.row.key


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda lines: lines[2:], "lacks a line that a_1_0 depends on"),
        (lambda lines: lines[1:], "cannot be read as a dump"),
        (lambda lines: [lines[0] | {"format_version": 3}], "format 3.*Upgrade"),
        (lambda lines: read_lines(OLD_DUMP), "format 1"),
        (lambda lines: [[]], "cannot be read as a dump"),
        (lambda lines: [], "no samples"),
    ],
)
def test_a_dump_that_cannot_be_read_back_is_named(change, message, tmp_path):
    lines = change(list(Dumper(tiny_tokenizer(), False).lines(1, group())))
    (tmp_path / "1.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    with pytest.raises(LockstepError, match=f"1.jsonl.*{message}"):
        restore(tmp_path / "1.jsonl")


def test_a_line_of_either_format_takes_another_score():
    score = Score(9.0, {"row": "mine", "length": 2})
    new = next(Dumper(tiny_tokenizer(), False, advantages={"a_0_0": np.ones(2)}).lines(1, group()))
    [old, *_], *_ = read_sessions(OLD_DUMP).values()
    for line in (new, old | {"acc": 1, "messages": "an extra"}):
        changed = rescored(line, score)
        assert [changed[name] for name in ("score", "reward", "extra_row", "length")] == [9, 9, "mine", 2]
        assert "acc" not in changed and changed.get("advantage") is None
        assert all(changed[name] == line[name] for name in ("uid", "output", "format_version"))
        assert ("messages" in changed) == (line is new)

"""Rows that are held out for validation, and prompts that are in both sets."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from configs.errors import LockstepError
from configs.schema import DataConfig
from configs.schema.data import DataFile
from rollout.prompts import Row
from trainer.data.holdout import Overlap, hold_out
from trainer.data.rows import load_rows, load_with_holdout

QUESTIONS = [{"q": f"question {number}", "a": number} for number in range(200)]


def row_of(text, file=0):
    return Row(text, [{"role": "user", "content": text}], "", None, {}, file=file, question=(text,))


def config_of(*files, **settings):
    return DataConfig(train_files=files, **{"prompt_template": "{q}", "ground_truth_key": "a", **settings})


def held_out(*files, **settings):
    return {row.ground_truth for row in load_rows(config_of(*files, **settings), "val")}


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 30), st.booleans())), st.integers(1, 5), st.integers(0, 9))
def test_each_row_is_on_one_side_with_all_its_equals(drawn, count, seed):
    rows = [row_of(f"a{'  ' if is_spaced else ' '}{number}", file) for file, number, is_spaced in drawn]
    rows += [row_of(f"b {number}") for number in range(10)]
    train, val = hold_out(rows, count, seed)
    assert sorted(map(id, train + val)) == sorted(map(id, rows)) and len(val) >= count
    assert not {tuple(row.origin.split()) for row in train} & {tuple(row.origin.split()) for row in val}


@pytest.mark.parametrize(("size", "counts"), [(0.1, [18, 2]), (30, [27, 3]), (1, [1, 0]), (0.0001, [1, 0])])
def test_a_share_or_a_count_is_divided_among_the_entries(size, counts):
    _, val = hold_out([row_of(str(number), int(number >= 180)) for number in range(200)], size, 0)
    assert [Counter(row.file for row in val)[file] for file in (0, 1)] == counts


def test_only_its_own_seed_and_the_questions_move_the_choice(save):
    name = save("a.jsonl", QUESTIONS)
    chosen = held_out(name, val_holdout=8)
    assert chosen == {4, 10, 32, 38, 84, 123, 159, 192}  # Stored runs rely on it.
    assert held_out(save("b.jsonl", QUESTIONS[::-1]), val_holdout=8) == chosen
    others = {"seed": 7, "shuffle": False, "train_max_samples": 5, "system_prompt": "Hi", "prompt_suffix": "?"}
    assert held_out(name, val_holdout=8, prompt_template="Solve {q}.", **others) == chosen
    assert held_out(name, val_holdout=8, prompt_template=None, prompt_key="q") == chosen
    assert held_out(name, val_holdout=20) > chosen
    assert held_out(name, val_holdout=8, val_holdout_seed=1) != chosen
    assert held_out(name, val_holdout=8, val_max_samples=3) == held_out(name, val_holdout=8, val_max_samples=3, seed=7)


def test_the_caps_come_after(save):
    name = save("a.jsonl", QUESTIONS)
    rows = load_with_holdout(config_of(name, val_holdout=0.5, train_max_samples=90, val_max_samples=10))
    assert (len(rows["train"]), len(rows["val"])) == (90, 10)
    assert not {row.ground_truth for row in rows["train"]} & held_out(name, val_holdout=0.5)


def test_a_question_stays_together_under_another_template_and_as_finished_text(save):
    finished = save("b.jsonl", [{"q": f"Solve {row['q']}", "a": row["a"]} for row in QUESTIONS])
    solving = DataFile(save("a.jsonl", QUESTIONS), prompt_template="Solve {q}")
    for other in ["a.jsonl", finished]:
        rows = load_with_holdout(config_of(solving, other, val_holdout=0.1))
        assert not {row.ground_truth for row in rows["train"]} & {row.ground_truth for row in rows["val"]}


@pytest.mark.parametrize("template", ["", "Play.", "{rules}"])
def test_rows_without_a_prompt_of_their_own_are_told_apart_by_their_columns(template, save):
    games = [{"rules": "Guess the word.", **row} for row in QUESTIONS]
    rows = load_with_holdout(config_of(save("a.jsonl", games), prompt_template=template, val_holdout=5))
    assert len(rows["val"]) == 5 and not Overlap.of(rows["train"], rows["val"])
    assert len(Overlap.of(rows["train"], [rows["train"][7]]).pairs) == 1


def test_something_must_be_left():
    with pytest.raises(LockstepError, match=r"leaves nothing to train on: there are 9 row\(s\), with 1 different"):
        hold_out([row_of("same")] * 9, 0.2, 0)


def test_prompts_in_both_sets_are_counted_and_named(save):
    train = load_rows(config_of(save("train.jsonl", QUESTIONS), prompt_template="Solve {q}"), "train")
    texts = ["new", " question  3\n", "Solve question 9", *(f"question {number}" for number in range(10, 15)), "other"]
    val = load_rows(config_of(save("test.jsonl", [{"q": text, "a": "x"} for text in texts])), "train")
    head, first, second, *_, tail = str(Overlap.of(train, val)).split("\n  ")
    assert head.startswith("7 of 9 validation rows have a prompt that is also trained on")
    assert first.startswith("test.jsonl, line 2 and train.jsonl, line 4: ")
    assert (second, tail) == ("test.jsonl, line 3 and train.jsonl, line 10: 'Solve question 9'", "... and 2 more.")
    assert not Overlap.of(train, val[:1])

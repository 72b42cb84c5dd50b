"""Prompts and ground truths that are built from a row's columns."""

import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from configs.errors import LockstepError
from configs.schema import DataConfig
from configs.schema.data import DatasetClassConfig
from trainer.data.limits import BadRow
from trainer.data.reading.files import Record
from trainer.data.rows import load_rows
from trainer.data.templates import Template

ROW = {
    "problem": r"Is {choices} in \frac{1}{2}?",
    "choices": ["x", r"\pi"],
    "answer": 1,
    "key": "B",
    "arc": {"text": ["up", "down"], "label": ["A", "B"]},
    "options": {"A": "yes", "B": "no", "C": None},
    "turns": [{"role": "user", "content": "Hi"}],
    "Correct Answer": 2.5,
    "nums": [3, 4],
    "hint": None,
    "unlabelled": -1,
    "blank": " ",
}


def fill(template, row=ROW):
    return Template(template, "the template").fill(row, {}).text


def load(name, **settings):
    return load_rows(DataConfig(train_files=(name,), **{"ground_truth_key": None, **settings}), "train")


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("{problem} Options: {choices}", r'Is {choices} in \frac{1}{2}? Options: ["x", "\pi"]'),
        ("{choices:letters}", "A. x\nB. \\pi"),
        ("{arc.text:lines}|{options:lines}", "up\ndown|A. yes\nB. no"),
        ("{nums} {nums:commas} {nums[0]} {nums[-1]}", "[3, 4] 3, 4 3 4"),
        ("{answer:letter} {key:letter} {choices[answer]} {arc.text[key]} {options[key]}", r"B B \pi down no"),
        ("{turns[0].content} {Correct Answer} { KEY }", "Hi 2.5 B"),
        ("{key}{hint?}{hint?:lines}{nums[7]?}", "B"),
        (r"{key} \boxed{} \text{cm} \frac{a}{b} x^{n} {1, 2} }{", r"B \boxed{} \text{cm} \frac{a}{b} x^{n} {1, 2} }{"),
        (r"{key} \boxed{{}} \boxed{{answer}} \boxed{{{answer}}}", r"B \boxed{} \boxed{answer} \boxed{1}"),
        ('{"a": {"b": {answer}}} {{"c": {key}}}', '{"a": {"b": 1}} {"c": B}'),
        ("", ""),
    ],
)
def test_a_template_gives(template, text):
    assert fill(template) == text


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{problme}", "the column 'problme' is missing; the row has ['problem', "),
        ("{key} {hint}", "Write {hint?} if a row may lack it, or {{hint}} if the braces are text"),
        (r"{key} \boxed{answer}", "Write {{answer}} for the text, or {{{answer}}} for the column's value"),
        ("{answer:.2f}", "must end in one of :letters, :lines, :commas, :letter"),
        ("{key!r}", "must end in one of"),
        ("{{ problem }}", "reads no column"),
        ("{turns}", "that holds messages"),
        ("{key:letters}", "that is 'B', and not a list"),
        ("{arc:letters}", "an object with ['text', 'label']"),
        ("{choices[unlabelled]}", "the label -1 is not one of 0 to 1"),
        ("{unlabelled:letter}", "the label -1"),
        ("{choices[label]}", "the row has no label"),
        ("Solve {blank}", "all that the template reads is empty"),
    ],
)
def test_a_template_is_refused(template, message):
    with pytest.raises((BadRow, LockstepError), match=re.escape(message)):
        fill(template)


PROSE = st.text("ab :.\n$é", max_size=5)
PIECES = st.one_of(PROSE, st.sampled_from(["{a}", "{b}", "{{}}", "{{a}}", "{{{b}}}", '{{"k": {a}}}']))


@given(st.lists(PIECES, max_size=8), st.text("{}ab\\$ ", max_size=12))
def test_it_agrees_with_str_format_and_values_stay_text(pieces, value):
    template = "{a}" + "".join(pieces)
    row = {"a": f"<{value}", "b": value}
    assert fill(template, row) == template.format(**row)


@given(st.text("{}[]ab0:?.\\^ ", max_size=14))
def test_any_template_gives_text_or_a_message(template):
    try:
        assert isinstance(fill(template, {"a": [1, {"b": None}], "b": 0}), str)
    except (BadRow, LockstepError) as error:
        assert "the template" in str(error)


@pytest.mark.parametrize("cell", ['["a b", "it\'s"]', str(["a b", "it's"]), str(np.array(["a b", "it's"]))])
def test_a_list_in_a_table(cell):
    assert fill("{c:letters} {c[n]} {o.k}", {"c": cell, "n": "1", "o": '{"k": 2}'}) == "A. a b\nB. it's it's 2"


def test_the_template_the_suffix_and_the_system_prompt_together(save):
    settings = {"prompt_template": "{q}!", "prompt_suffix": "?", "system_prompt": "Be {q}."}
    text = '[{"role": "user", "content": "x"}]'
    [row] = load(save("quiz.jsonl", [{"q": text, "n": 2}]), ground_truth_template="{n:letter}", **settings)
    assert row.messages == [{"role": "system", "content": "Be {q}."}, {"role": "user", "content": f"{text}!?"}]
    assert (row.ground_truth, row.data_source, row.columns) == ("C", "quiz", {"q": text, "n": 2})


def test_a_system_prompt_goes_before_a_rows_own(save):
    own = [{"role": "developer", "content": "Use Go."}, {"role": "user", "content": "Hi"}]
    [row] = load(save("a.jsonl", [{"prompt": own}]), system_prompt="Be brief.")
    assert row.messages == [{"role": "system", "content": "Be brief.\n\nUse Go."}, own[1]]


def test_only_a_string_that_stays_alone_is_plain_text(save):
    name = save("a.jsonl", [{"prompt": "Hi"}, {"prompt": '[{"role": "user", "content": "Hi"}]'}])
    assert [row.is_plain_text for row in load(name, prompt_suffix="!")] == [True, False]
    assert not load(name, system_prompt="a")[0].is_plain_text
    assert not load(name, prompt_template="{prompt}")[0].is_plain_text


def test_a_key_follows_the_prompt_and_the_truth_alone(save):
    Path("b.csv").write_text("a,prompt,level\n1,Ho,3\n2,Hi,3\n1,Hi,3\n")
    [row] = load(save("a.jsonl", [{"prompt": "Hi", "a": "1"}]), ground_truth_key="a")
    assert [other.key == row.key for other in load("b.csv", ground_truth_key="a")] == [False, False, True]


def test_a_key_survives_other_wording_and_tells_tasks_without_a_truth_apart(save):
    name = save("a.jsonl", [{"prompt": "Play", "word": "a"}, {"prompt": "Play", "word": "b"}])
    assert len({row.key for row in load(name)}) == 2
    [first, _] = load(name, ground_truth_key="word")
    [reworded, _] = load(name, ground_truth_key="word", prompt_template="Now: {prompt}", system_prompt="Be brief.")
    assert first.key == reworded.key and first.messages != reworded.messages


def test_only_the_default_ground_truth_may_be_absent(save):
    name = save("a.jsonl", [{"prompt": "Hi", "solution": "1"}])
    [row] = load_rows(DataConfig(train_files=(name,)), "train")
    assert row.ground_truth is None and "set data.ground_truth_key" in row.ground_truth_problem
    assert load(name)[0].ground_truth_problem is None
    with pytest.raises(LockstepError, match="the column 'answer' is missing"):
        load(name, ground_truth_key="answer")


def test_a_data_set_class_is_left_to_build_its_prompts():
    config = DataConfig(("a",), custom_cls=DatasetClassConfig("a.py", "A"), system_prompt="b", prompt_template="{c}")
    [row] = load_rows(config, "train", lambda *_: [Record("item 0", {"prompt": "Hi"}, has_filler_nulls=False)])
    assert row.messages == [{"role": "user", "content": "Hi"}]


def test_an_optional_column_must_be_in_some_row(save):
    name = save("a.jsonl", [{"q": "a"}, {"q": "b", "hint": "c"}])
    assert [row.messages[0]["content"] for row in load(name, prompt_template="{q}{hint?}")] == ["a", "bc"]
    with pytest.raises(LockstepError, match=r"data.prompt_template reads \{hnit\?\}, but no row of a.jsonl has"):
        load(name, prompt_template="{q}{hnit?}")


def test_a_leaked_answer_and_a_constant_prompt_are_warned_of(save, caplog):
    name = save("a.jsonl", [{"q": "a", "answer": "b"}])
    load(name, prompt_template="{q}", ground_truth_key="answer")
    assert not caplog.messages
    load(name, prompt_template="{q} {answer}", ground_truth_key="answer")
    load(name, prompt_template="$q")
    leak, constant = caplog.messages
    assert "puts the ground truth of a.jsonl into its prompts" in leak and "reads no column" in constant


def test_empty_text_in_a_prompt_is_counted_unless_it_is_optional(save, caplog):
    name = save("a.jsonl", [{"q": "a", "choices": "b"}, {"q": " ", "choices": "c"}])
    load(name, prompt_template="{q?} {choices}")
    assert not caplog.messages
    load(name, prompt_template="{q} {choices}")
    assert caplog.messages == ["{q} is empty in 1 of 2 prompts, first a.jsonl, line 2. If that is meant, write {q?}."]


def test_a_prompt_that_ends_with_its_answer_is_warned_of_and_templates_part_the_two(save, caplog):
    question, answer = {"role": "user", "content": "2 + 2?"}, {"role": "assistant", "content": "4"}
    name = save("a.jsonl", [{"messages": [question, answer, question]}, {"messages": [question, answer]}])
    rows = load(name, prompt_template="{messages[0].content}", ground_truth_template="{messages[-1].content}")
    assert (rows[1].messages, rows[1].ground_truth, caplog.messages) == ([question], "4", [])
    load(name, prompt_key="messages")
    (warning,) = caplog.messages
    assert warning.startswith("1 of 2 prompts end with an assistant's message, first a.jsonl, line 2.")

"""Entries with settings of their own, and prompts as they are typed in a shell, in YAML and in Python."""

import json
import re
import shlex
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from configs.checks import check_config
from configs.compose import load_config
from configs.errors import LockstepError
from configs.schema.data import DataFile
from configs.secrets import shareable_settings
from configs.settings import config_from
from configs.sweep import runs_of

LATEX = r"Solve ${problem}$ in \boxed{}, (if) you can't: a=b"


def data_of(line):
    return load_config(shlex.split(line)).data


@pytest.mark.parametrize(
    ("typed", "text"),
    [
        ("'{problem} Options: {choices}'", "{problem} Options: {choices}"),
        ("'{problem}'", "{problem}"),
        (shlex.quote(LATEX), LATEX),
        ("\"'{a}, {b}'\"", "{a}, {b}"),
        ('\'"{a}" or "{b}"\'', '"{a}" or "{b}"'),
        ("'${data.prompt_key}: {a}'", "prompt: {a}"),
        ("null", None),
    ],
)
def test_prose_arrives_as_it_is_typed(typed, text):
    data = data_of(f"data.prompt_template={typed} +data.system_prompt={typed}")
    assert (data.prompt_template, data.system_prompt) == (text, text)


@settings(max_examples=15)
@given(st.lists(st.sampled_from([*"{}[],:='\" \né#", "\\a", "${a}", "${"]), max_size=10), st.sampled_from(["", "\\"]))
def test_any_prose_arrives_as_it_is_typed(pieces, ending):
    text = f"Q{''.join(pieces)}{ending}"
    assert load_config([f"data.prompt_template={text}"]).data.prompt_template == text


def test_a_suffix_keeps_hydras_reading_where_there_is_one():
    assert data_of("data.prompt_suffix=' Think.'").prompt_suffix == "Think."
    assert data_of(r"data.prompt_suffix=' So, \boxed{}.'").prompt_suffix == r" So, \boxed{}."


def test_only_quoted_templates_are_swept():
    runs = runs_of(["data.prompt_template='{a}, now','{b}'", "data.system_prompt=Yes, you"])
    swept = [load_config(run.overrides).data for run in runs]
    assert [(data.prompt_template, data.system_prompt) for data in swept] == [
        ("{a}, now", "Yes, you"),
        ("{b}", "Yes, you"),
    ]


def test_a_mix_is_the_same_in_a_shell_in_yaml_in_python_and_as_stored():
    template = r"${q}$, \boxed{}"
    entry = {"path": "~/é.csv", "prompt_template": template, "ground_truth_key": None, "scorer": "my.py:f"}
    lone = {"path": "owner/name", "configuration": "2024", "split": "test[:10%]"}
    wanted = ((DataFile(**entry), "~/b.jsonl"), (DataFile(**lone),))
    Path("mine.yaml").write_text(
        f"data:\n  train_files:\n  - path: ~/é.csv\n    prompt_template: '{template}'\n    ground_truth_key: null\n"
        "    scorer: my.py:f\n  - ~/b.jsonl\n  val_files: {path: owner/name, configuration: 2024, split: 'test[:10%]'}"
    )
    typed = load_config(
        [
            f'data.train_files=[{{path: ~/é.csv, prompt_template: "{template}", ground_truth_key: null, '
            "scorer: my.py:f}, ~/b.jsonl]",
            "data.val_files={path:owner/name,configuration:2024,split:test[:10%]}",
        ]
    )
    for config in [
        typed,
        load_config([], ".", "mine"),
        config_from({"data.train_files": [entry, "~/b.jsonl"], "data.val_files": lone}, None),
        config_from({"data": json.loads(json.dumps(shareable_settings(typed)["data"]))}, None),
    ]:
        assert (config.data.train_files, config.data.val_files) == wanted
    changed = load_config(["data.train_files.0.system_prompt=Be {brief}, please"], ".", "mine")
    assert changed.data.train_files[0] == DataFile(**entry, system_prompt="Be {brief}, please")
    assert data_of("data.val_files=[a/b@test[:5],c]").val_files == ("a/b@test[:5]", "c")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.train_files=[a,{path:b,template:c}]", "Did you mean data.train_files.1.prompt_template?"),
        ("data.train_files=[{scorer:b}]", "data.train_files.0 has no path"),
        ("data.train_files=[[a]]", "data.train_files must be text or {path: ...}"),
        ("data.val_holdout=1.5", "a share below 1, or a whole number"),
        ("data.prompt_template={q} \boxed{}", r"has the control character \b"),
        ("data.ground_truth_template=", "is empty"),
        ("data.custom_cls.path=a.py", "data.train_files.0 has settings of its own"),
        ("data.custom_cls.path=a.py", "data.val_holdout needs the same rows"),
    ],
)
def test_bad_settings_are_named(override, message):
    with pytest.raises(LockstepError, match=re.escape(message)):
        check_config(load_config(["data.train_files=[{path:a}]", "data.val_holdout=2", override]))


def test_an_unquoted_template_in_yaml_is_explained():
    Path("mine.yaml").write_text("data:\n  prompt_template: {problem}")
    with pytest.raises(LockstepError, match="Put the template in single quotes"):
        load_config([], ".", "mine")


def test_idle_settings_and_a_typed_line_break_are_warned_of(caplog):
    overrides = ["data.train_files=a", "data.val_files=b", "data.val_holdout=2", "data.prompt_key=q"]
    overrides += [r"data.prompt_template={q}\nSo", r"data.system_prompt=a \neq b", "actor_rollout_ref.model.path=m"]
    check_config(load_config(overrides))
    assert [message[:64] for message in caplog.messages if "data." in message] == [
        "No effect, because data.val_files is set: data.val_holdout.",
        "No effect, because data.prompt_template is set: data.prompt_key.",
        "data.prompt_template has a backslash and an n, which stay as the",
    ]


@pytest.mark.parametrize("split", ["train", "val"])
def test_each_entry_is_read_in_its_own_way(split, save, typed):
    save("plain.jsonl", [{"question": "a", "answer": "1"}])
    save("quiz.jsonl", [{"stem": "b", "options": ["x", "y"], "label": 1, "data_source": "theirs"}])
    save("chat.jsonl", [{"text": "c", "topic": "poems"}])
    entries = [
        "plain.jsonl",
        '{path: quiz.jsonl, prompt_template: "{stem} {options:commas}", ground_truth_template: "{label:letter}", '
        "data_source: mine, scorer: boxed, system_prompt: Choose.}",
        "{path: chat.jsonl, prompt_key: text, ground_truth_key: null, system_prompt: null, reward_fn_key: topic}",
    ]
    shared = ["data.prompt_template=Q: {question}", "data.system_prompt=Solve.", "data.ground_truth_key=answer"]
    rows = typed(f"data.{split}_files=[{', '.join(entries)}]", *shared, split=split)
    assert [[message["content"] for message in row.messages] for row in rows] == [
        ["Solve.", "Q: a"],
        ["Choose.", "b x, y"],
        ["c"],
    ]
    assert [(row.file, row.ground_truth, row.data_source, row.scorer) for row in rows] == [
        (0, "1", "plain", None),
        (1, "B", "mine", "boxed"),
        (2, None, "poems", None),
    ]
    with pytest.raises(LockstepError, match=rf"chat.jsonl, line 1: the column 'stem' .* data.{split}_files.0.prompt_t"):
        typed(f"data.{split}_files={entries[1].replace('quiz', 'chat')}", split=split)


def test_rows_without_a_data_source_get_their_entrys_name(save, typed):
    for name in ["sums.v2.jsonl", "shards/part-1.jsonl"]:
        save(name, [{"prompt": "a"}])
    rows = typed("data.train_files=[sums.v2.jsonl,shards,shards/part-*.jsonl]", "data.ground_truth_key=null")
    assert [row.data_source for row in rows] == ["sums.v2", "shards", "shards"]
    with pytest.raises(LockstepError, match="the column 'topic' is missing"):
        typed("data.train_files=shards", "data.ground_truth_key=null", "data.reward_fn_key=topic")

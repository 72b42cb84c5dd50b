"""The rows of supervised training, from their files to their tokens."""

import json

import pandas
import pytest

from configs.compose import load_config
from configs.errors import LockstepError
from configs.user_code import UserCode
from tests.support.models import tiny_tokenizer
from trainer.data.rows import load_rows
from trainer.preflight.inputs import load_inputs

QUESTION, REPLY = {"role": "user", "content": "1+1?"}, {"role": "assistant", "content": "2"}
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": {"a": 1}}}]}


def dialogues(name, *overrides):
    config = load_config(["trainer.supervised=true", f"data.train_files={name}", *overrides])
    return load_rows(config.data, "train", as_dialogues=True)


@pytest.fixture
def learnt(tiny_model):
    """Of each row: its text, and the part that carries loss."""

    def learnt(name, *overrides):
        own = ["trainer.supervised=true", f"model.path={tiny_model()}", f"data.train_files={name}"]
        with UserCode.given().in_use() as code:
            rows = load_inputs(load_config([*own, "data.train_batch_size=1", *overrides]), code).train_rows
        decode, found = tiny_tokenizer().decode, []
        for each in (row.trajectory for row in rows):
            with_loss = [token for token, has_loss in zip(each.response_ids, each.loss_mask, strict=True) if has_loss]
            found.append((decode(each.ids), decode(with_loss)))
        return found

    return learnt


@pytest.mark.parametrize(
    ("row", "overrides"),
    [
        ({"messages": [QUESTION, REPLY]}, []),
        ({"Messages": json.dumps([QUESTION, REPLY]), "prompt": "unread", "response": "unread"}, []),
        ({"messages": [{**QUESTION, "role": "USER"}, {**REPLY, "role": "Assistant "}]}, []),
        ({"prompt": "1+1?", "response": 2}, []),
        ({"prompt": [QUESTION], "completion": [REPLY]}, ["data.response_key=completion"]),
        ({"x": {"q": "1+1?", "a": "2"}, "messages": "unread"}, ["data.prompt_key=x.q", "data.response_key=x.a"]),
        ({"a": 1, "Response": "2"}, ["data.prompt_template='{a}+{a}?'"]),
        ({"prompt": [QUESTION, REPLY]}, ["data.messages_key=prompt"]),
    ],
)
@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
def test_each_form_in_each_format_gives_the_same_dialogue(row, overrides, suffix, save):
    table = pandas.DataFrame([row, row])
    if suffix == "csv" and "x" in row:
        table = pandas.json_normalize([row, row])
    writers = {"jsonl": lambda name: save(name, [row, row]), "parquet": table.to_parquet}
    writers.get(suffix, lambda name: table.to_csv(name, index=False))(f"rows.{suffix}")
    for dialogue in dialogues(f"rows.{suffix}", *overrides):
        assert (dialogue.messages, dialogue.first_reply) == ([QUESTION, REPLY], 1)


def test_a_file_has_columns_of_its_own(save):
    save("a.jsonl", [{"prompt": "1+1?", "answer": "2"}])
    save("b.jsonl", [{"chat": [QUESTION, REPLY]}])
    rows = dialogues("[{path:a.jsonl,response_key:answer},{path:b.jsonl,messages_key:chat}]")
    assert [row.messages for row in rows] == [[QUESTION, REPLY]] * 2


def test_a_prompts_examples_carry_no_loss_and_the_settings_add_to_the_prompt(save, learnt):
    save(
        "rows.jsonl", [{"prompt": [QUESTION, REPLY, QUESTION], "response": "two"}, {"messages": [QUESTION, REPLY] * 2}]
    )
    (_, examples), (text, dialogue) = learnt("rows.jsonl", "data.system_prompt=hi", "data.prompt_suffix=so")
    assert (examples, dialogue) == ("two<end>", "2<end>2<end>")
    assert text.startswith("<start>system\nhi<end>\n<start>user\n1+1?so<end>") and text.count("so") == 1


def test_the_responses_to_one_prompt_are_held_out_together(save):
    rows = [{"messages": [{**QUESTION, "content": f"{q}?"}, {**REPLY, "content": a}]} for q in "abcd" for a in "xyz"]
    overrides = [f"data.train_files={save('rows.jsonl', rows)}", "data.val_holdout=1", "data.system_prompt=hi"]
    held = load_rows(load_config(overrides).data, "val", as_dialogues=True)
    assert len(held) == 3 and len({row.messages[1]["content"] for row in held}) == 1


def test_tools_and_the_switch_for_thinking_reach_the_template(learnt):
    tools = [{"name": "add", "parameters": {"properties": {"a": {"type": "integer"}}}}, {"name": "sub"}]
    rows = [{"messages": [QUESTION, REPLY], "tools": tools, "enable_thinking": False}, {"messages": [QUESTION, REPLY]}]
    pandas.DataFrame(rows).to_parquet("rows.parquet")
    template = (
        "{% for each in tools or [] %}{{ each.function | length }}{% endfor %}{{ (enable_thinking | string) | lower }}"
        "{% for each in messages %}:{{ each.content }}<end>{% endfor %}{% if add_generation_prompt %}:{% endif %}"
    )
    found = learnt("rows.parquet", f"model.custom_chat_template='{template}'", "data.enable_thinking_default=true")
    assert [text for text, _ in found] == ["21false:1+1?<end>:2<end>", "true:1+1?<end>:2<end>"]


@pytest.mark.parametrize(
    ("way", "expected"),
    [
        ("right", ("<start>user\n1+1?<end>\n<start>assistant\nabcd", "abcd")),
        ("left", ("ghijklmnopqrstuvwxyz0123456<end>",) * 2),
    ],
)
def test_a_dialogue_over_the_limit_is_refused_dropped_or_cut(way, expected, save, learnt, caplog):
    long = {**REPLY, "content": "abcdefghijklmnopqrstuvwxyz0123456"}
    save("rows.jsonl", [{"messages": [QUESTION, long]}, {"messages": [QUESTION, REPLY]}])
    with pytest.raises(
        LockstepError, match=r"line 1: the dialogue has 57 tokens, and the limit is 27\. Raise data.max_"
    ):
        learnt("rows.jsonl", "data.max_length=27")
    assert [text for _, text in learnt("rows.jsonl", "data.max_length=27", "data.filter_overlong_prompts=true")] == [
        "2<end>"
    ]
    assert "dropped 1 of 2 dialogues over 27 tokens" in caplog.text
    limit = {"right": 27, "left": 28}[way]
    text, with_loss = learnt("rows.jsonl", f"data.max_length={limit}", f"data.truncation={way}")[0]
    assert text == expected[0] and with_loss == expected[1][way == "left" :]  # Nothing predicts the first token.


def test_a_dump_of_another_vocabulary_is_read_from_its_messages(save, learnt, caplog):
    line = {
        "format_version": 2,
        "uid": "a_0_0",
        "is_final": True,
        "prompt": [QUESTION],
        "messages": [REPLY],
        "score": 1,
    }
    line |= {"input": "user\n1+1?", "output": "2", "prompt_ids": [9], "response_ids": [8, 1], "response_mask": [1, 1]}
    others = [{"score": 0.5}, {"score": None}, {"is_final": False}, {"stop_reason": "finish_length"}, {"error": "x"}]
    others.append({"stop_reason": "unknown", "session": {"cut_replies": 1}})
    save("1.jsonl", [line, *(line | other for other in others)])
    with caplog.at_level("INFO"):
        found = learnt("1.jsonl", "data.min_score=1", "data.prompt_suffix=again")
    assert found == [("<start>user\n1+1?<end>\n<start>assistant\n2<end>", "2<end>")]
    assert caplog.text.count("Left out 1 row(s)") == 4 and "Left out 2 row(s) that were cut off" in caplog.text
    with pytest.raises(LockstepError, match=r"has no rows\. Left out 6 row\(s\) that score below data.min_score=2"):
        learnt("1.jsonl", "data.min_score=2")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a", "completion": "b"}, "set data.prompt_key and data.response_key"),
        ({"messages": [QUESTION]}, "has no message of the assistant"),
        ({"messages": [QUESTION, REPLY, QUESTION, {**REPLY, "role": "gpt"}]}, "has the role 'gpt'"),
        ({"messages": [REPLY]}, "begins with the assistant"),
        ({"messages": [{"from": "human", "value": "a"}]}, 'a list of {"role"'),
        ({"prompt": "a", "response": [QUESTION]}, "must begin with a message of the assistant"),
        ({"messages": [QUESTION, {**REPLY, "weight": 0.5}]}, "weight must be 0 or 1"),
        ({"messages": [QUESTION, {**REPLY, "tool_calls": ["add"]}]}, "tool_calls must be a list of"),
        ({"messages": [QUESTION, {**REPLY, "tool_calls": [{"name": "a", "arguments": "{"}]}]}, "must be a JSON object"),
        ({"messages": [QUESTION, REPLY], "tools": "add"}, "'tools' is not valid JSON"),
        ({"messages": [QUESTION, REPLY], "enable_thinking": "maybe"}, "must be true or false"),
    ],
)
def test_a_bad_row_is_named(row, message, save):
    with pytest.raises(LockstepError, match=r"rows\.jsonl, line 2") as error:
        dialogues(save("rows.jsonl", [{"messages": [QUESTION, CALL]}, row]))
    assert message in str(error.value)

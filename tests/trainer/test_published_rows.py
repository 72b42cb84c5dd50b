"""Rows as they are published: dialogues in OpenAI's form, and parquet as the `datasets` library writes it."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from configs.errors import LockstepError
from configs.schema import DataConfig
from rollout import chat_api
from rollout.agents.turns import dialogue_ids
from rollout.prompts import PromptFormat, PromptRenderer
from tests.support.agents import byte_tokenizer
from trainer.data.reading.files import read_records
from trainer.data.rows import load_rows

ARGUMENTS = {"trees": ["oak", "elm"], "town": "Zürich"}
CALL = {"id": "call00000", "type": "function", "function": {"name": "plant", "arguments": json.dumps(ARGUMENTS)}}


def dialogue(calls):
    return [
        {"role": "developer", "content": "Be brief.", "tool_calls": None},
        {"role": "user", "content": "Hello.", "tool_calls": None},
        {"role": "assistant", "content": "Yes?", "tool_calls": []},
        {"role": "user", "content": "Plant them."},
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "tool", "tool_call_id": "call00000", "content": "done"},
    ]


def row_of(messages, folder):
    row = {"prompt": messages, "data_source": "toy", "reward_model": {"ground_truth": "1"}}
    (folder / "rows.jsonl").write_text(json.dumps(row))
    return load_rows(DataConfig(train_files=(str(folder / "rows.jsonl"),)), "train")[0]


def renderer_of(template):
    return PromptRenderer(byte_tokenizer(template), PromptFormat(99_999, "error", {}, 999, "key"))


@pytest.mark.parametrize(
    "template", ["qwen3_coder", "qwen3_5_think", "glm4moe", "gemma4", "qwen2_5", "llama3_1", "gptoss", "deepseekv3"]
)
def test_a_row_with_an_earlier_call_is_rendered_as_the_gateway_renders_it(template, tmp_path):
    renderer = renderer_of(template)
    ids = renderer.ids(row_of(dialogue([CALL]), tmp_path))
    assert ids == dialogue_ids(renderer, chat_api.read_messages({"messages": dialogue([CALL])}), ())
    assert ids == dialogue_ids(renderer, dialogue([CALL]), ())
    text = renderer.tokenizer.decode(ids)
    assert "Be brief." in text and "Zürich" in text and '\\"' not in text and "None" not in text


@pytest.mark.parametrize(
    "calls", [json.dumps([CALL]), [{"id": "call00000", "name": "plant", "arguments": ARGUMENTS}]], ids=["text", "flat"]
)
def test_other_spellings_of_a_call_give_the_same_prompt(calls, tmp_path):
    renderer = renderer_of("qwen3_coder")
    assert renderer.ids(row_of(dialogue(calls), tmp_path)) == renderer.ids(row_of(dialogue([CALL]), tmp_path))


def test_arguments_that_are_not_json_are_left_to_the_template(tmp_path):
    row = row_of(dialogue([{"function": {"name": "plant", "arguments": "{oak"}}]), tmp_path)
    assert '"arguments": {oak' in renderer_of("qwen3").text(row.messages)
    with pytest.raises(LockstepError, match="line 1: the chat template cannot render it"):
        renderer_of("qwen3_coder").ids(row)


def as_json(values):
    return pyarrow.array([json.dumps(value) for value in values], pyarrow.json_())


def test_fields_of_parquets_json_type_are_values(tmp_path):
    message, truths, tools_kwargs = {"role": "user", "content": "q"}, ["18", ["a"]], [{"f": {"create_kwargs": {}}}, {}]
    columns = {
        "prompt": pyarrow.ListArray.from_arrays([0, 1, 2], as_json([message] * 2)),
        "data_source": ["toy"] * 2,
        "reward_model": pyarrow.StructArray.from_arrays([as_json(truths)], ["ground_truth"]),
        "extra_info": pyarrow.StructArray.from_arrays([as_json(tools_kwargs), ["[1]"] * 2], ["tools_kwargs", "text"]),
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "rows.parquet", row_group_size=1)
    rows = load_rows(DataConfig(train_files=(str(tmp_path / "rows.parquet"),)), "train")
    assert [(row.messages, row.ground_truth) for row in rows] == [([message], truth) for truth in truths]
    assert [row.extra_info for row in rows] == [{"tools_kwargs": each, "text": "[1]"} for each in tools_kwargs]


@pytest.mark.parametrize("stored_as_json", ["message", "arguments"])
def test_a_null_argument_stays_where_parquet_can_tell_it_from_filler(stored_as_json, tmp_path):
    arguments = {"tree": "oak", "town": None}
    if stored_as_json == "message":
        messages = as_json([{"role": "assistant", "tool_calls": [{"name": "plant", "arguments": arguments}]}])
    else:
        call = pyarrow.StructArray.from_arrays([["plant"], as_json([arguments]), [None]], ["name", "arguments", "id"])
        calls = pyarrow.ListArray.from_arrays([0, 1], call)
        messages = pyarrow.StructArray.from_arrays([["assistant"], calls], ["role", "tool_calls"])
    table = pyarrow.table({"prompt": pyarrow.ListArray.from_arrays([0, 1], messages), "data_source": ["toy"]})
    pyarrow.parquet.write_table(table, tmp_path / "rows.parquet")
    [row] = load_rows(DataConfig(train_files=(str(tmp_path / "rows.parquet"),), ground_truth_key=None), "train")
    [call] = row.messages[0]["tool_calls"]
    assert call["function"]["arguments"] == arguments and "id" not in call


def test_a_field_of_the_json_type_that_is_not_json_names_its_row(tmp_path):
    table = pyarrow.table({"prompt": pyarrow.array(["1", "{"], pyarrow.json_())})
    pyarrow.parquet.write_table(table, tmp_path / "rows.parquet")
    with pytest.raises(LockstepError, match="row 2: the column 'prompt' has a field of the type JSON"):
        list(read_records(str(tmp_path / "rows.parquet"), "key"))


@pytest.mark.slow
def test_a_file_with_more_than_2_gib_of_test_cases_in_a_thousand_rows(tmp_path):
    group = pyarrow.table({"reward_model": [{"ground_truth": "x" * 5_000_000}] * 10})
    with pyarrow.parquet.ParquetWriter(tmp_path / "rows.parquet", group.schema) as writer:
        for _ in range(45):
            writer.write_table(group)
    assert sum(1 for _ in read_records(str(tmp_path / "rows.parquet"), "key")) == 450

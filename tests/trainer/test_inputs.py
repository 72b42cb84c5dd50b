import json
import re

import pyarrow
import pyarrow.parquet
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from configs.errors import LockstepError
from configs.schema import DataConfig, ModelConfig
from tests.support.inputs import inputs_with
from tests.support.models import tiny_config
from tests.support.sessions import config_with
from trainer.data.rows import load_rows
from trainer.data.stream import DataPosition, PromptStream
from workers.model.files import load_model_config


def row(text="hi", **columns):
    prompt = [{"role": "user", "content": text}]
    return {"prompt": prompt, "data_source": "openai/gsm8k", "reward_model": {"ground_truth": "1"}, **columns}


def write(path, rows):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        lines = [each if isinstance(each, str) else json.dumps(each) for each in rows]
        path.write_text("\n".join(lines) if path.suffix == ".jsonl" else f"[{','.join(lines)}]")
    return path


@pytest.fixture
def inputs_of(tiny_model, tmp_path):
    def inputs_of(rows, name="rows.jsonl", **settings):
        base = {"model.path": tiny_model(), "data.train_batch_size": 1, "trainer.default_local_dir": tmp_path / "run"}
        return inputs_with(config_with({**base, "data.train_files": write(tmp_path / name, rows), **settings}))

    return inputs_of


def prompts_of(inputs):
    return [inputs.renderer.tokenizer.decode(inputs.renderer.ids(each)) for each in inputs.train_rows]


def test_files_of_three_formats_and_differing_columns_merge(tmp_path):
    files = [
        write(tmp_path / "a.parquet", [row("a", extra_info={"index": 1, "question": "q"}, ability="math")]),
        write(tmp_path / "b.jsonl", [row("b", extra_info={"index": 2}, level=3), "", row("c", extra_info=None)]),
        write(tmp_path / "c.json", [row(prompt="d")]),
    ]
    rows = load_rows(DataConfig(train_files=tuple(map(str, files))), "train")
    assert [each.messages for each in rows] == [[{"role": "user", "content": text}] for text in "abcd"]
    assert [tuple(each.extra_info.values()) for each in rows] == [(1, "q"), (2, None), (None, None), (None, None)]
    assert [each.origin.rpartition("/")[2] for each in rows][::2] == ["a.parquet, row 1", "b.jsonl, line 3"]


def test_parquets_filler_nulls_do_not_reach_the_prompt(inputs_of):
    def calling(**arguments):
        call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"arguments": arguments}}]}
        return row(prompt=[{"role": "user", "content": "go"}, call])

    rows = [calling(a=1), calling(b=2)]
    together = prompts_of(inputs_of(rows, "rows.parquet"))
    assert together == [prompts_of(inputs_of([each], "rows.parquet"))[0] for each in rows]
    assert "null" not in together[0] and ": 1}" in together[0]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ('{"prompt": [', "line 2: not valid JSON"),
        ("[1]", "line 2: a row must be an object"),
        (row(prompt=None), "line 2: the column 'prompt' is missing.*data.prompt_key"),
        (row(data_source=None), "line 2: the column 'data_source' is missing"),
        (row(reward_model="1"), "line 2: reward_model must be"),
        (row(reward_model={"ground_truth": None}), "line 2: reward_model.ground_truth is null"),
        (row(prompt=[{"role": "user"}]), "line 2: the prompt must be text or a list"),
        (row(extra_info="x"), "line 2: extra_info must be an object"),
        (row(data_source="mine"), "line 2: no built-in scorer covers the data source 'mine'"),
        (row("x" * 600), "line 2: the prompt has 619 tokens, and the limit is 512"),
    ],
)
def test_an_unusable_row_stops_the_start_with_its_file_and_line(bad, message, inputs_of):
    with pytest.raises(LockstepError, match="rows.jsonl, " + message):
        inputs_of([row(), bad, row()])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data.val_files": "absent.parquet"}, "data.val_files: there is no file .*absent.parquet"),
        ({"model.path": "/no/such/model"}, "actor_rollout_ref.model.path: there is no folder /no/such/model"),
        ({"critic.model.path": "./absent"}, "critic.model.path: there is no folder"),
        ({"data.train_batch_size": 3}, "data.train_batch_size=3, but there are 2 training rows"),
        ({"model.override_config.hiden_size": 3}, "override_config.hiden_size: a llama config has no such field"),
        ({"model.custom_chat_template": "'{{ 1 / 0 }}'"}, "line 1: the chat template cannot render it"),
        ({"rollout.prompt_length": 5}, "Raise actor_rollout_ref.rollout.prompt_length"),
        ({"rollout.max_model_len": 5}, "Raise actor_rollout_ref.rollout.max_model_len"),
        ({"model.override_config.vocab_size": 20}, "line 1: the prompt has the token id .* has 20 embeddings"),
        ({"rollout.max_model_len": 10**6}, "the model has 32768 positions"),
        ({"trainer.rollout_data_dir": "/dev/null/x"}, "trainer.rollout_data_dir: cannot make the folder"),
        ({"data.max_prompt_length": 2, "data.filter_overlong_prompts": True}, "every prompt is over 2 tokens"),
    ],
)
def test_a_bad_setting_is_named(settings, message, inputs_of):
    with pytest.raises(LockstepError, match=message):
        inputs_of([row(), row()], **settings)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.parquet", b"text", "cannot read"),
        ("a.jsonl", b"", "has no rows"),
        ("a.jsonl", b'{"a": "\xff"}', "line 1: not UTF-8"),
        ("a.json", b"[\n{},\n{]", "line 3: not valid JSON"),
        ("a.txt", b"", "must end in"),
    ],
)
def test_an_unreadable_file_is_named(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(LockstepError, match=f"(?=.*{re.escape(name)})(?=.*{message})"):
        load_rows(DataConfig(train_files=(str(tmp_path / name),)), "train")


def test_overrides_reach_the_fields_that_a_config_derives(tmp_path):
    tiny_config("qwen2", rope_parameters={"rope_type": "default", "rope_theta": 5e5}).save_pretrained(tmp_path)
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192}
    changes = {"rope_scaling": yarn, "use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
    config = load_model_config(ModelConfig(str(tmp_path), override_config=changes), "model.path")
    assert (config.rope_parameters["rope_type"], config.rope_parameters["rope_theta"]) == ("yarn", 5e5)
    assert (config.layer_types, config.sliding_window) == (["full_attention", "sliding_attention"], 4)


def test_a_critic_must_know_the_actors_tokens(inputs_of, tmp_path):
    tiny_config("llama", vocab_size=20).save_pretrained(tmp_path / "critic")
    with pytest.raises(LockstepError, match="another vocabulary"):
        inputs_of([row()], **{"critic.model.path": tmp_path / "critic"})


def test_the_filter_measures_what_the_rollout_sends_and_counts_what_it_drops(inputs_of, caplog):
    rows, settings = [row("a"), row("abcde")], {"data.max_prompt_length": 24, "data.filter_overlong_prompts": True}
    assert len(inputs_of(rows, **settings).train_rows) == 2
    longer = inputs_of(rows, **settings, **{"data.apply_chat_template_kwargs.speaker": "assistants"})
    assert prompts_of(longer) == ["<start>user\na<end>\n<start>assistants\n"]
    assert re.search(r"dropped 1 of 2 prompts over 24 tokens: .*rows.jsonl, line 2", caplog.text)


@pytest.mark.parametrize(("side", "kept"), [("left", "efghi"), ("right", "abcde"), ("middle", "abghi")])
def test_truncation(side, kept, inputs_of, caplog):
    template = "'{{ messages[0].content }}'"
    settings = {"data.max_prompt_length": 5, "data.truncation": side, "model.custom_chat_template": template}
    assert prompts_of(inputs_of([row("abcdefghi"), row("abc")], **settings)) == [kept, "abc"]
    assert f"truncated ({side}) 1 of 2" in caplog.text


def test_without_a_chat_template_the_prompt_is_its_text(inputs_of, tiny_model, tmp_path, caplog):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model())
    tokenizer.chat_template = None
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    assert prompts_of(inputs_of([row("abc")], **{"model.tokenizer_path": tmp_path / "tokenizer"})) == ["abc"]
    assert "no chat template" in caplog.text


def test_sampling_settings_and_every_eos_id_reach_the_plans(inputs_of, tiny_model):
    inputs = inputs_of([row()], **{"rollout.top_p": 0.5, "rollout.val_kwargs.n": 4, "model.path": tiny_model("gpt2")})
    train, val = inputs.train_plan, inputs.val_plan
    assert (train.sampling.stop_ids, train.sampling.top_p, train.sampling.repetition_penalty) == ((1, 4), 0.5, 1.0)
    assert (val.samples, val.sampling.temperature, val.sampling.top_p, val.context_length) == (4, 0.0, 1.0, 64)
    assert inputs_of([row()], **{"rollout.ignore_eos": True}).train_plan.sampling.stop_ids == ()


def test_a_row_cap_takes_a_seeded_subset_or_the_first_rows(tmp_path):
    file = str(write(tmp_path / "a.jsonl", [row(str(index)) for index in range(30)]))

    def chosen(**settings):
        rows = load_rows(DataConfig(val_files=(file,), val_max_samples=3, **settings), "val")
        return [each.messages[0]["content"] for each in rows]

    assert chosen(shuffle=False) == ["0", "1", "2"]
    assert chosen(seed=1) == chosen(seed=1) != chosen(seed=2)


@given(st.integers(1, 9), st.integers(1, 9), st.data())
def test_resuming_after_any_step_continues_the_same_stream(batch_size, spare_rows, data):
    rows, config, epochs = range(batch_size + spare_rows - 1), DataConfig(train_batch_size=batch_size), 3
    whole = PromptStream(rows, config, DataPosition())
    steps = whole.batches_left(epochs)
    assert steps == epochs * (len(rows) // batch_size)
    drawn = [(whole.draw(batch_size), whole.position) for _ in range(steps)]
    stop = data.draw(st.integers(0, steps - 1))
    resumed = PromptStream(rows, config, drawn[stop][1])
    assert resumed.batches_left(epochs) == steps - stop - 1
    assert [resumed.draw(batch_size) for _ in range(stop + 1, steps)] == [prompts for prompts, _ in drawn[stop + 1 :]]


def test_each_epoch_has_every_row_once_in_an_order_of_its_own():
    def epochs(**settings):
        stream = PromptStream(range(20), DataConfig(train_batch_size=20, **settings), DataPosition())
        return [stream.draw(20) for _ in range(2)]

    first, second = epochs(seed=1)
    assert sorted(first) == sorted(second) == list(range(20)) and first != second
    assert epochs(seed=1) == [first, second] != epochs(seed=2)
    assert epochs(shuffle=False) == [list(range(20))] * 2

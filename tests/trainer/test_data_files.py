"""Data as people and other programs save it gives the clean file's rows, or a message that names the cause."""

import bz2
import csv
import gzip
import io
import json
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from configs.errors import LockstepError
from configs.schema import DataConfig
from reward.verifiers import gsm8k
from rollout.prompts import PromptFormat, PromptRenderer, Row
from tests.support.models import tiny_tokenizer
from trainer.data import limits
from trainer.data.reading.files import Record, read_records
from trainer.data.rows import fit_to_length, load_rows

GSM8K = Path(__file__).parents[2] / "../shared/data/gsm8k"
PLAIN = {"prompt_key": "question", "ground_truth_key": "answer", "default_data_source": "openai/gsm8k"}
PAIRS = [{"question": 'Zoë said "hi";\nthen, 2\u2028+ 3?', "answer": "007"}, {"question": "[1, 2] €", "answer": "1.10"}]
EXPECTED = [([{"role": "user", "content": pair["question"]}], pair["answer"]) for pair in PAIRS]
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "It's 2 + 3"}]
ROW = {"prompt": MESSAGES, "data_source": "sums", "reward_model": {"ground_truth": "5"}, "extra_info": {"split": "a"}}
OTHERS = {name: value for name, value in ROW.items() if name != "prompt"}


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table(rows, **options):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), lineterminator="\n", **options)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), content := io.BytesIO())
    return content.getvalue()


def load(*entries, **settings):
    return load_rows(DataConfig(train_files=tuple(map(str, entries)), **settings), "train")


def pairs_of(*entries):
    return [(row.messages, row.ground_truth) for row in load(*entries, **PLAIN)]


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", lines(PAIRS)),
        ("a.json", json.dumps(PAIRS, indent=1, ensure_ascii=False)),
        ("a.csv", table(PAIRS)),
        ("a.TSV", table(PAIRS, delimiter="\t")),
    ],
    ids=["jsonl", "json", "csv", "tsv"],
)
def test_encodings_line_ends_and_compression(name, text, save):
    for encoding in ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"]:
        for newline in ["\n", "\r\n", "\r"]:
            content = f"\n{text}\n \n".replace("\n", newline).encode(encoding)
            for suffix, compress in [("", bytes), (".gz", gzip.compress), (".bz2", bz2.compress)]:
                assert pairs_of(save(name + suffix, compress(content))) == EXPECTED


LAYOUTS = {
    "list.jsonl": json.dumps(PAIRS),
    "lines.json": lines(PAIRS),
    "indented.jsonl": "\n".join(json.dumps(pair, indent=2) for pair in PAIRS),
    "joined.jsonl": "".join("\ufeff" + lines([pair]) for pair in PAIRS),
    "joined.csv": "".join("\ufeff" + table([pair]) for pair in PAIRS),
    "joined.jsonl.gz": b"".join(gzip.compress(lines([pair]).encode()) for pair in PAIRS),
    "excel.csv": "sep=;\n" + table(PAIRS, delimiter=";") + ";\n",
    "index.csv": table([{"": index, **pair} for index, pair in enumerate(PAIRS)]),
    "capitals.csv": table(PAIRS).replace("question,answer", "Question, ANSWER "),
    "a.parquet.gz": gzip.compress(parquet(PAIRS)),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(name, save):
    assert pairs_of(save(name, LAYOUTS[name])) == EXPECTED


FAULTS = [
    ("a.csv", "question,answer\ncafé,1".encode("cp1252"), "line 2: not UTF-8"),
    ("a.json", '[\n{"question": "café"}]'.encode("cp1252"), "line 2: not UTF-8"),
    ("a.csv", 'question,answer\n"a\nb",1\nc, d,2', "line 4: the row has 3 cells.*needs double quotes"),
    ("a.tsv", 'question\tanswer\n"a\t1\nb"\t2\n', 'line 2: a " opens a cell here and closes it on line 3'),
    ("a.tsv", 'question\tanswer\na\t"1\nb\t2\nc\t3"\n', 'line 2: a " opens a cell here and closes it on line 4'),
    ("a.csv", "question,answer\na", "line 2: the row has 1 cells"),
    ("a.csv", "Report\nquestion,answer", r"the header names \['Report'\]. The first line must"),
    ("a.csv", 'question,answer\n"a,1\nb,2', "line 2: not valid CSV"),
    ("a.csv", "question,answer,answer\na,1,2", "line 1: two columns are named 'answer'"),
    ("a.csv", "question,answer\na,1\nTotal,", "line 3: the column 'answer' is missing"),
    ("a.csv", "question,answer\n", "has no rows"),
    ("a.jsonl", '{"question": "a", "answer": 1, "answer": 2}', "line 1: an object has the key 'answer' twice"),
    ("a.jsonl", '{"question": "a", "answer": " "}', "line 1: the column 'answer' is empty"),
    ("a.csv", table([{"question": '[{"from": "human", "value": "a"}]', "answer": 1}]), "the prompt must be text or"),
    ("a.jsonl", '{"question": " ", "answer": 1}', "line 1: the column 'question' is empty"),
    ("a.jsonl", '{"question": "a", "answer": NaN}', "line 1: the column 'answer' is missing.*data.ground_truth_key"),
    ("a.jsonl", r'{"question": "\ud83d", "answer": 1}', "line 1: the prompt has half of a surrogate pair"),
    ("a.jsonl", '{"question": "[{\\"role\\": \\"us", "answer": 1}', "line 1: the prompt starts like a list"),
    ("a.jsonl", '{"a": ' + "9" * 100_001 + "}", "line 1: a number has more than 100,000 digits"),
    ("a.jsonl", '{"answer": 1, "question": ' + "9" * 5000 + "}", "line 1: the prompt must be text or.* is 999"),
    ("a.jsonl", '{"a": ' + "[" * 100 + "]" * 100 + "}", "line 1: the row is nested more than 100"),
    ("a.jsonl", '{"a": ' + "[" * 100_000, "line 1: the row is nested more than 100"),
    ("a.jsonl.gz", gzip.compress(lines(PAIRS).encode())[:-12], "cannot read"),
]


@pytest.mark.parametrize(("name", "content", "message"), FAULTS, ids=[message for *_, message in FAULTS])
def test_a_fault_is_named(name, content, message, save):
    with pytest.raises(LockstepError, match=f"(?=.*{name})(?=.*{message})"):
        pairs_of(save(name, content))


def test_size_limits(save, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROW_CHARACTERS", 100)
    monkeypatch.setattr(limits, "MAX_PROMPT_CHARACTERS", 50)
    long = {"question": "a", "answer": "1" * 100}
    for path, message in [
        (save("a.jsonl", lines([PAIRS[0], long])), "Line 2 has more than 100 characters"),
        (save("a.parquet", parquet([PAIRS[0], long])), "row 2: the row has more than 100 characters"),
        (save("b.jsonl", lines([{"question": "a" * 51}])), "line 1: the prompt has more than 50 characters"),
    ]:
        with pytest.raises(LockstepError, match=message):
            pairs_of(path)


def test_fields_of_extra_info_cannot_grow_with_the_rows(save):
    with pytest.raises(LockstepError, match="line 1001: by this row, extra_info has more than 1,000"):
        load(save("a.jsonl", lines({**ROW, "extra_info": {f"id{index}": 1}} for index in range(1100))))


@pytest.mark.parametrize(
    "columns",
    [
        {name: value if isinstance(value, str) else json.dumps(value) for name, value in ROW.items()},
        {name: str(value) for name, value in ROW.items()},
        {
            "prompt": json.dumps(MESSAGES),
            "data_source": "sums",
            "reward_model.ground_truth": 5,
            "extra_info.split": "a",
        },
        {name: str(np.array(value) if name == "prompt" else value) for name, value in ROW.items()},
    ],
    ids=["json", "pandas", "flattened", "numpy"],
)
def test_nested_values_in_a_table(columns, save):
    [row] = load(save("a.csv", table([columns])))
    assert row == Row(row.origin, MESSAGES, "sums", "5", {"split": "a"}, columns=OTHERS)


def test_dotted_columns_nest_to_any_depth_and_may_not_clash(save):
    [row] = load(save("a.jsonl", lines([{**ROW, "extra_info.tools_kwargs.add.n": 1}])))
    assert row.extra_info == {"split": "a", "tools_kwargs": {"add": {"n": 1}}}
    with pytest.raises(LockstepError, match="and another one give the same field"):
        load(save("a.jsonl", lines([{**ROW, "extra_info.split": "b"}])))


def test_optional_columns(save):
    path = save("a.jsonl", lines([{"prompt": "a", "n": {"x": 1.5}}, {**ROW, "n": {"x": 0}}]))
    rows = load(path, default_data_source="mine", ground_truth_key="n.x", prompt_suffix="?")
    assert [(row.data_source, row.ground_truth, row.extra_info["split"]) for row in rows] == [
        ("mine", 1.5, None),
        ("sums", 0, "a"),
    ]
    assert [message["content"] for row in rows for message in row.messages] == ["a?", "Be brief.", "It's 2 + 3?"]
    assert [row.ground_truth for row in load(path, default_data_source="mine", ground_truth_key=None)] == [None] * 2
    with pytest.raises(LockstepError, match=r"line 1: the column 'data_source' is missing.*data\.default_data_source"):
        load(path, ground_truth_key=None)


def test_text_parts_are_joined_and_video_and_audio_are_refused(save):
    def saying(*parts):
        return {"prompt": [{"role": "user", "content": list(parts)}]}

    text = {"type": "text", "text": "a"}
    [row] = load(save("a.jsonl", lines([{**ROW, **saying(text, text), "images": [], "videos": None}])))
    assert row.messages == [{"role": "user", "content": "aa"}]
    for media in [{"videos": "a.mp4"}, {"audios": [{}]}, saying(text, {"type": "video"})]:
        with pytest.raises(LockstepError, match=r"line 1: .*text and images only"):
            load(save("a.jsonl", lines([{**ROW, **media}])))


@pytest.mark.parametrize("names", [("training", "validation"), ("trainset", "testset"), ("rows", "test")])
def test_a_folder_with_held_out_rows_is_refused(names, save):
    files = [save(f"rows/{name}.jsonl", lines([ROW])) for name in names]
    with pytest.raises(LockstepError, match="several splits"):
        load(files[0].parent)


def test_encoded_messages_may_begin_with_any_key(save):
    [row] = load(save("a.jsonl", lines([ROW | {"prompt": json.dumps([{"id": 1, **MESSAGES[1]}])}])))
    assert row.messages[0]["content"] == MESSAGES[1]["content"]


def test_a_folder_or_a_pattern_is_one_entry(save, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    save("my shards/part-10.jsonl", lines(PAIRS[1:]))
    save("my shards/part-2.jsonl", lines(PAIRS[:1]))
    for name in ["_SUCCESS", ".ipynb_checkpoints/part-2.jsonl", "README.md"]:
        save(f"my shards/{name}", "x")
    entries = ["~/my shards", "~/my shards/part-*.jsonl", save("[1].csv", table(PAIRS))]
    assert pairs_of(*entries) == EXPECTED * 3
    assert [row.file for row in load(*entries, **PLAIN)] == [0, 0, 1, 1, 2, 2]
    assert [record.columns for record in read_records("~/my shards", "key")] == PAIRS


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train-0.jsonl", "test-0.jsonl"], r"several splits \(test, train\)"),
        (["a.jsonl", "a.csv"], r"several formats \(.csv, .jsonl\)"),
        (["a.txt"], "has no file that ends in"),
    ],
)
def test_an_ambiguous_folder_is_refused(names, message, save, tmp_path):
    for name in names:
        save(name, lines(PAIRS))
    with pytest.raises(LockstepError, match=message):
        pairs_of(tmp_path)


def test_problems_are_listed_across_files_and_counted(save, tmp_path):
    entries = [save("a.jsonl", "{}\n" * 30), tmp_path / "absent.csv", save("c.jsonl", '{"a\n' + lines([ROW, {}]))]
    with pytest.raises(LockstepError) as error:
        load(*entries)
    head, *listed, tail = str(error.value).replace(f"{tmp_path}/", "").split("\n  ")
    assert (head, tail) == ("data.train_files has 33 problems:", "... and 23 more.")
    places = [*(f"a.jsonl, line {n}" for n in range(1, 8)), "data.train_files", "c.jsonl, line 1", "c.jsonl, line 3"]
    assert [message.partition(":")[0] for message in listed] == places


def test_batches_give_each_rows_own_ids_and_name_each_bad_row():
    renderer = PromptRenderer(tiny_tokenizer(), PromptFormat(5, "error", {}, 100, "the limit"))
    renderer.tokenizer.chat_template = "{{ messages[0].content }}{{ '' if messages[0].content != 'bad' else 1 / 0 }}"
    texts = ["a" * (1 + index % 6) for index in range(300)]
    rows = [Row(f"row {text}", [{"role": "user", "content": text}], "", None, {}) for text in [*texts, "bad", ""]]
    assert renderer.whole_ids_of([(row, ()) for row in rows[:6]]) == [[5] * length for length in range(1, 7)]
    kept = fit_to_length(rows[:300], renderer, lambda row: (), True, "data.train_files").rows
    assert [row.messages[0]["content"] for row in kept] == [text for text in texts if len(text) <= 5]
    with pytest.raises(LockstepError, match=r"(?s)3 problems.*aaaaaa: .* 6 tokens.*bad: the chat.*row : .* no tokens"):
        fit_to_length(rows[-5:], renderer, lambda row: (), False, "data.train_files")


def test_a_source_replaces_the_readers_and_applies_the_cap_itself():
    def source(files, cap, key):
        assert (files, cap, key) == (("absent",), 1, "data.val_files")
        return [Record(f"item {index}", ROW, False) for index in range(2)]

    rows = load_rows(DataConfig(val_files=("absent",), val_max_samples=1), "val", source)
    assert [(row.origin, row.messages) for row in rows] == [("item 0", MESSAGES), ("item 1", MESSAGES)]


@pytest.mark.skipif(not GSM8K.exists(), reason="needs the GSM8K files in ../shared/data")
def test_gsm8k_as_published_equals_the_prepared_file(save):
    suffix = ' Let\'s think step by step and output the final answer after "####".'
    prepared, raw = load(GSM8K / "test.parquet"), GSM8K / "test-raw.jsonl"
    for path in [raw, save("raw.csv", table([record.columns for record in read_records(str(raw), "key")]))]:
        for row, twin in zip(load(path, **PLAIN, prompt_suffix=suffix), prepared, strict=True):
            assert (row.messages, row.data_source) == (twin.messages, twin.data_source)
            gsm8k.check_ground_truth(row.ground_truth)
            assert gsm8k.compute_score(f"#### {twin.ground_truth}", row.ground_truth)["score"] == 1

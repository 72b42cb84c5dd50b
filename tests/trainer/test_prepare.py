import json
from pathlib import Path

import pyarrow.parquet
import pytest

from configs.errors import LockstepError
from configs.schema import DataConfig
from reward import sentences
from tests.support.command import read_lines
from trainer.prepare import prepare, prepare_if_missing

GSM8K = Path(__file__).parents[3] / "shared/data/gsm8k"


@pytest.mark.skipif(not GSM8K.is_dir(), reason="the GSM8K files are not beside the checkout")
def test_gsm8k_gets_the_prompts_and_answers_that_verl_gives_it(tmp_path):
    prepare("gsm8k", tmp_path / "made", test=str(GSM8K / "test-raw.jsonl"))
    ours, theirs = (
        read_lines(tmp_path / "made/test.jsonl"),
        pyarrow.parquet.read_table(GSM8K / "test.parquet").to_pylist(),
    )
    assert [(row["prompt"], row["data_source"], row["reward_model"]["ground_truth"]) for row in ours] == [
        (row["prompt"], row["data_source"], row["reward_model"]["ground_truth"]) for row in theirs
    ]


def test_math_takes_the_last_box_and_a_bad_row_leaves_nothing(tmp_path):
    def prepared(name, *solutions):
        rows = [json.dumps({"problem": "?", "solution": solution}) + "\n" for solution in solutions]
        (tmp_path / "raw.jsonl").write_text("".join(rows))
        prepare("math", tmp_path / name, train=str(tmp_path / "raw.jsonl"))
        return [row["reward_model"]["ground_truth"] for row in read_lines(tmp_path / name / "train.jsonl")]

    assert prepared("good", r"$\boxed{1}$, so $\boxed{\frac{1}{2}}$", r"$\boxed 9$") == [r"\frac{1}{2}", "9"]
    with pytest.raises(LockstepError, match="line 2: its solution has no final answer"):
        prepared("bad", r"\boxed{1}", "one")
    with pytest.raises(LockstepError, match="good is not empty"):
        prepared("good", r"\boxed{1}")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["good", "raw.jsonl"]


def test_a_recipes_data_is_made_once_and_only_if_it_is_used(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    prepare_if_missing(DataConfig(("mine.jsonl",), prepare="arithmetic"), is_dry_run=False)
    assert not list(tmp_path.iterdir())
    config = DataConfig(("data/arithmetic/train.jsonl",), prepare="arithmetic")
    prepare_if_missing(config, is_dry_run=False)
    train, test = ({str(row["prompt"]) for row in read_lines(path)} for path in sorted(tmp_path.glob("data/*/*"))[::-1])
    assert len(train) > len(test) == 200 and not train & test
    Path(config.train_files[0]).write_text("edited")
    prepare_if_missing(config, is_dry_run=False)
    assert Path(config.train_files[0]).read_text() == "edited"


def test_no_word_of_the_quickstart_is_in_both_files(tmp_path):
    prepare("sentences", tmp_path / "made")
    rows = [row for name in ("train", "test") for row in read_lines(tmp_path / f"made/{name}.jsonl")]
    words = [row["reward_model"]["ground_truth"] for row in rows]
    assert len(set(words)) == len(words) > 200
    assert all(f'"{word}"' in row["prompt"][-1]["content"] for word, row in zip(words, rows, strict=True))


@pytest.mark.parametrize(
    ("reply", "stop_reason", "score", "is_right"),
    [
        ('"Owls hunt at night."', "completed", 1, True),
        ("owls hunt at night, when", "length", 0.5, True),
        ("The owls hunt at night.", "completed", 0, False),
        ("Owls' eyes are very large.", "completed", 0, False),
        ("Owls owls owls owls", "completed", 0, False),
        ("", "completed", 0, False),
    ],
)
def test_the_quickstarts_reward(reply, stop_reason, score, is_right):
    result = sentences.compute_score("sentences", reply, "owls", {"stop_reason": stop_reason})
    assert (result["score"], result["acc"]) == (score, is_right)

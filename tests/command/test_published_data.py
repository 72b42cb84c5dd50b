"""Raw files, as they are published, through the command."""

import json
from pathlib import Path

import pytest

from tests.support.command import read_lines, read_metrics, run_warm, toy_settings
from tests.support.hub import in_place_of_the_real_one

MIX = "[quiz.jsonl, {path: sums.csv, prompt_key: question, ground_truth_key: total, data_source: arithmetic}]"


@pytest.fixture
def settings(tiny_model, tmp_path):
    quiz = [{"problem": f"pick {{{number}}}", "choices": ["a", "b"], "answer": number % 2} for number in range(6)]
    (tmp_path / "quiz.jsonl").write_text("".join(json.dumps(row) + "\n" for row in quiz))
    (tmp_path / "sums.csv").write_text("question,total\n" + "".join(f"{n} + 1,{n + 1}\n" for n in range(6)))
    return toy_settings(tmp_path, tiny_model()) | {
        "data.train_files": MIX,
        "data.train_weights": "[1,1]",
        "data.prompt_template": "{problem} options: {choices}",
        "data.ground_truth_template": "{answer:letter}",
        "data.system_prompt": "be brief: {please}",
        "data.val_holdout": 4,
        "data.train_batch_size": 4,
        "data.max_prompt_length": 90,
    }


def test_the_plan_shows_each_entry_and_a_missing_column_is_named_without_a_model(settings, tmp_path):
    settings |= {"trainer.dry_run": True}
    output = run_warm(tmp_path, settings).output
    for line in [
        "val is held out of data.train_files, with the seed 0",
        "No prompt is in both sets",
        "train: quiz.jsonl: 4 rows; data source quiz",
        "val: sums.csv: 2 rows; data source arithmetic",
        "be brief: {please}",
        " + 1",
        "Its ground truth: '",
    ]:
        assert line in output, output
    output = run_warm(tmp_path, settings | {"data.val_files": "quiz.jsonl", "data.val_max_samples": 3}).output
    assert output.count("3 of 3 validation rows have a prompt that is also trained on") == 2, output
    wrong = {"data.prompt_template": "{problem} {options}", "model.path": tmp_path / "absent", "trainer.dry_run": False}
    run_warm(tmp_path, settings | wrong, check=False).assert_refused("line 1: the column 'options' is missing")


@pytest.mark.extended
def test_a_mix_of_raw_files_trains_and_resumes_with_the_same_rows_held_out(settings, tmp_path):
    def prompts(folder):
        return [{line["input"] for line in read_lines(path)} for path in sorted(Path(tmp_path, folder).glob("*.jsonl"))]

    settings |= {"trainer.save_freq": 1, "trainer.test_freq": 1, "trainer.validation_data_dir": tmp_path / "validation"}
    run_warm(tmp_path, settings | {"trainer.total_training_steps": 1})
    assert "Resumed from" in run_warm(tmp_path, settings | {"trainer.total_training_steps": 2}).output
    trained = set.union(*prompts("rollouts"))
    before, first, second = prompts("validation")
    assert before == first == second and (len(trained), len(before)) == (8, 4) and not trained & before
    assert all("be brief: {please}" in prompt for prompt in trained)
    names = read_metrics(tmp_path / "run")[2]
    assert {name.split("/")[1] for name in names if name.startswith("val-core/")} == {"quiz", "arithmetic"}
    moved = run_warm(tmp_path, settings | {"data.val_holdout_seed": 1}, check=False)
    moved.assert_refused("as held out, capped and filtered, gives other rows than quiz.jsonl, sums.csv gave")


def test_the_plan_for_a_data_set_of_the_hub(settings, tmp_path):
    for split in ("train", "test"):
        (tmp_path / "published/data").mkdir(parents=True, exist_ok=True)
        (tmp_path / f"published/data/{split}.jsonl").write_text((tmp_path / "quiz.jsonl").read_text())
    settings |= {"data.train_files": "owner/quiz", "data.val_files": "owner/quiz@test[:2]", "trainer.dry_run": True}
    del settings["data.train_weights"], settings["data.val_holdout"]
    with in_place_of_the_real_one(tmp_path / "cache") as hub:
        hub.publish("owner/quiz", tmp_path / "published")
        output = run_warm(tmp_path, settings).output
    assert "train: owner/quiz: 6 rows; data source owner/quiz" in output, output
    assert "owner/quiz@test[:2], row 1 and owner/quiz, row 1: 'pick {0} options" in output, output

"""Runs the commands of docs/tutorial/own-task.md on its own files. Only a tiny model and smaller sizes are added."""

import pytest

from tests.support.command import read_lines, run_warm
from tests.support.evaluating import evaluate, figures
from tests.support.manual import COMMANDS, block
from trainer.tracking.evaluations import Evaluation


@pytest.mark.extended
def test_from_a_raw_file_and_a_trl_reward_to_a_paired_comparison(tmp_path, tiny_model):
    # A random model often says a digit, and never the sum of two large numbers.
    more = "".join(f"What is {one} + {other}?,{one + other}\n" for one in range(5) for other in range(5))
    (tmp_path / "sums.csv").write_text(block("question,answer") + more)
    for name in ("last_number.py", "sums.yaml"):
        (tmp_path / name).write_text(block(f"# {name}"))
    small = {"model.path": tiny_model(), "data.val_holdout": 16, "trainer.device": "cpu", "trainer.precision": "fp32"}
    small |= {"trainer.total_training_steps": 2, "trainer.save_freq": 1}
    slow, fast, compare, every_step = (words[2:] for page, words in COMMANDS if page == "tutorial/own-task.md")
    assert (slow[0], fast[0], compare[0], every_step[0]) == (*["trainer.main_ppo_sync"] * 2, *["trainer.evaluate"] * 2)
    run_warm(tmp_path, small, *slow[1:])
    run_warm(tmp_path, small | {"actor.optim.lr": 0.02}, *fast[1:])
    output = evaluate(tmp_path, *compare[1:]).output

    runs = [tmp_path / "checkpoints/sums" / name for name in ("slow", "fast")]
    before, after = (_mean_by_row(run / "evaluations/1/dumps/2.jsonl") for run in runs)
    [comparison] = Evaluation.read(runs[1] / "evaluations/1").comparisons
    mean = comparison.differences[0]
    assert (mean.source, mean.statistic, mean.prompts) == ("sums", "mean@4", 16) and not comparison.notes
    assert mean.low < mean.value == pytest.approx(sum(after[row] - before[row] for row in before) / 16)
    assert {each.row for each in comparison.better} == {row for row in before if after[row] > before[row]}
    assert {each.row for each in comparison.worse} == {row for row in before if after[row] < before[row]}
    assert comparison.better or comparison.worse
    assert "reward majority@4" in output and f"[{mean.low:+.3f}, {mean.high:+.3f}]" in output

    evaluate(tmp_path, *every_step[1:])
    by_step = figures(runs[1] / "evaluations/2")
    assert list(by_step) == [0, 1, 2] and by_step[2] == figures(runs[1] / "evaluations/1")[2]
    assert "checkpoints/sums/slow step 2" in (runs[1] / "report.html").read_text()


def _mean_by_row(dump):
    means = {}
    for line in read_lines(dump):
        means[line["row"]] = means.get(line["row"], 0) + line["score"] / 4
    return means

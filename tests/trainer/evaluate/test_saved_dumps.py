"""`trainer.evaluate` on dumps that it only reads: figures, comparisons and refusals. It needs no Ray."""

import dataclasses
import json

import pytest

from reward.score import Score
from tests.support import format_1
from tests.support.command import read_lines, read_metrics
from tests.support.evaluating import evaluate, figures
from tests.support.models import tiny_tokenizer
from tests.support.sessions import scored
from trainer.collection.metrics.validation import validation_metrics
from trainer.tracking.dumps import Dumper
from trainer.tracking.evaluations import Evaluation

SCORES = {
    "r": Score(1.0, {"acc": True, "pred": "right"}),
    "w": Score(-0.5, {"acc": False, "pred": "wrong"}),
    "f": Score(0.0, error="raised", dropped=True),
    "n": Score(0.0, dropped=True, applies=False),
}


@pytest.fixture(autouse=True)
def no_reports(monkeypatch):
    """Each is megabytes. The tests of the command open them."""
    monkeypatch.setattr("trainer.evaluate.record.write_report", lambda *arguments: None)


def dump(folder, step, answers, source="toy"):
    """`answers` has a letter of SCORES for each sample of each question."""
    sessions = []
    for place, (question, letters) in enumerate(answers.items()):
        for index, letter in enumerate(letters):
            blank = scored(f"val-{place}", index, 0, responses=[[5], [6]], source=source)
            row = dataclasses.replace(blank.row, messages=[{"role": "user", "content": question}])
            sessions.append(dataclasses.replace(blank, row=row, score=SCORES[letter]))
    folder.mkdir(exist_ok=True)
    Dumper(tiny_tokenizer(), with_token_ids=False).write(folder, step, sessions)
    return sessions


def test_a_dump_gives_the_figures_that_validation_logged_for_it(tmp_path):
    sessions = dump(tmp_path / "dumps", 3, {"a": "rrwf", "b": "wwww", "c": "rnrw", "d": "rrrr"})
    output = evaluate(tmp_path, "dumps/3.jsonl", "--k", "3").output
    found = figures(tmp_path / "evaluations/1")[3]
    assert found["toy/acc/mean@4"].value == pytest.approx((2 / 4 + 0 + 2 / 3 + 1) / 4)
    assert found.pop("toy/acc/pass@3").value == 0.75 and found.pop("toy/acc/majority@3")
    logged = validation_metrics(sessions)
    assert len(found) == len([name for name in logged if name.endswith("/low")]) == 7
    for name, figure in found.items():
        assert figure.value == logged.get(f"val-core/{name}", logged.get(f"val-aux/{name}"))
        assert (figure.low, figure.high) == (logged[f"val-interval/{name}/low"], logged[f"val-interval/{name}/high"])
    assert "acc pass@3" in output and "acc majority@4" in output and "pass@2" not in output
    assert "1 of 16 samples failed" in output and "no reward applies to 1 of 16" in output


def test_prompts_are_paired_by_what_they_ask_and_listed_each_way(tmp_path):
    same = {f"same {number}": "rw" for number in range(5)}
    gained = {f"gained {number}": "ww" for number in range(20)}
    dump(tmp_path / "a", 1, {**same, **gained, "lost \x1b[2J": "rr", "only in a": "rr"})
    dump(tmp_path / "b", 7, {"lost \x1b[2J": "rwww", **dict.fromkeys(gained, "rrrr"), **dict.fromkeys(same, "rwrw")})
    output = evaluate(tmp_path, "a", "b", "--output", "out").output
    [comparison] = Evaluation.read(tmp_path / "out/2").comparisons
    assert Evaluation.read(tmp_path / "out/1").comparisons == [comparison]
    mean = comparison.differences[0]
    assert (mean.variable, mean.prompts, mean.before, mean.after) == ("acc", 26, 3.5 / 26, 22.75 / 26)
    assert 0 < mean.low < mean.value == pytest.approx(19.25 / 26) and mean.value < mean.high
    assert [each.statistic for each in comparison.differences] == ["mean@4", "pass@1", "pass@2", "majority@2", "mean@4"]
    assert [(each.prompt, each.before, each.after) for each in comparison.worse] == [("lost \x1b[2J", 1, 0.25)]
    changes = read_lines(tmp_path / "out/2" / comparison.changes_file)
    assert {each["prompt"] for each in changes[:-1]} == set(gained) and changes[-1]["prompt"] == "lost \x1b[2J"
    assert "20 prompt(s) got better and 1 worse" in output and "1 of the 27 prompts of a step 1 are only" in output
    assert r"lost \x1b[2J" in output and "\x1b" not in output

    reverse = evaluate(tmp_path, "out/2", "out/1").output
    assert Evaluation.read(tmp_path / "evaluations/2").comparisons[0].differences[0].low == pytest.approx(-mean.high)
    assert "]  worse" in reverse and "]  better" in output


def test_each_step_is_compared_with_the_first_and_one_changed_prompt_proves_nothing(tmp_path):
    for step, answer in [(0, "w"), (5, "w"), (10, "r")]:
        dump(tmp_path / "dumps", step, {"a": answer, "b": "r", "c": "w"})
    output = evaluate(tmp_path, "dumps", "--steps", "all").output
    comparisons = Evaluation.read(tmp_path / "evaluations/1").comparisons
    assert [(each.after, each.better_count) for each in comparisons] == [("dumps step 5", 0), ("dumps step 10", 1)]
    assert output.count("no clear difference") == 4
    evaluate(tmp_path, "evaluations/1")
    assert list(figures(tmp_path / "evaluations/2")) == [0, 5, 10]


def test_steps_of_training_that_drew_other_prompts_get_their_figures_and_no_comparison(tmp_path):
    dump(tmp_path / "dumps", 1, {"a": "rw"})
    dump(tmp_path / "dumps", 2, {"b": "rr"})
    assert "Steps 1 and 2 have no scored prompt in common" in evaluate(tmp_path, "dumps").output
    assert list(figures(tmp_path / "evaluations/1")) == [1, 2]


def test_the_dumps_of_the_first_release_are_compared_too(tmp_path):
    format_1.copy_run(tmp_path)
    evaluate(tmp_path, "validation")
    for step, found in figures(tmp_path / "evaluations/1").items():
        logged = read_metrics(tmp_path / "run")[step]
        for name, figure in found.items():
            assert figure.value == pytest.approx(logged.get(f"val-core/{name}", logged.get(f"val-aux/{name}")))
    assert Evaluation.read(tmp_path / "evaluations/1").comparisons
    evaluate(tmp_path, "validation", "--rescore", check=False).assert_refused("format 1")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("dumps other", "no scored prompt in common"),
        ("dumps --steps 2", "dumps has no step 2. It has 1."),
        ("dumps/1.jsonl --steps all", "--steps picks among"),
        ("dumps --samples 2", "only dumps were named"),
        ("dumps reward.timeout=3", "add --rescore"),
        ("dumps trainer.logger=wandb", "trainer.logger does not apply"),
        ("rows.jsonl", "A data file goes in --data"),
        ("cut.jsonl", "cut.jsonl, line 3"),
        ("twice.jsonl", "comes twice"),
        ("failed", "No sample in failed/1.jsonl has a score"),
        ("dumps/nothing", "dumps/nothing does not exist"),
        (".", "holds no run.json"),
        ("mistyped", "is taken for a model"),
        ("org/model --rescore", "--rescore takes saved dumps"),
        ("org/model --data rows.jsonl --k 4", "--k 4 needs"),
    ],
)
def test_refusals(tmp_path, words, message):
    dump(tmp_path / "dumps", 1, {"a": "r"})
    dump(tmp_path / "other", 1, {"b": "r"})
    dump(tmp_path / "failed", 1, {"b": "f"})
    text = (tmp_path / "dumps/1.jsonl").read_text()
    (tmp_path / "cut.jsonl").write_text(text + text[:40])
    (tmp_path / "twice.jsonl").write_text(text * 2)
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "?"}))
    evaluate(tmp_path, *words.split(), check=False).assert_refused(message)
    assert (tmp_path / "evaluations").exists() == (words == "dumps other")

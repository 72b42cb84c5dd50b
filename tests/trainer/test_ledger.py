"""The ledger of prompts, its files, and the curriculum that reads it."""

import dataclasses
import itertools
import json
import statistics
import tracemalloc
from collections import Counter

import numpy as np
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from configs.errors import LockstepError
from configs.schema import CurriculumConfig, DataConfig, FilterGroupsConfig, TrainerConfig
from reward.score import Score
from rollout.prompts import Row
from tests.support.sessions import scored
from trainer.collection.curriculum import Curriculum
from trainer.collection.ledger import table
from trainer.collection.ledger.entries import Draw, Ledger
from trainer.collection.ledger.solved import Solved, ledger_metrics, solved_of, thresholds_of
from trainer.collection.policies import Refill, WholeBatch
from trainer.data.stream import DataPosition, PromptStream
from trainer.step_log import StepLog
from trainer.tracking.ledger_files import LedgerFiles, read_summary


def rows_of(words, source="toy", file=0):
    return [
        Row(f"{source}, line {line}", [{"role": "user", "content": str(word)}], source, "truth", {}, file=file)
        for line, word in enumerate(words, 1)
    ]


def group_of(row, scores):
    """Session i has i + 1 sampled tokens, and one of a tool."""
    group = []
    for index, score in enumerate(scores):
        session = scored("a", index, 0, responses=[[5] * (index + 2)], masks=[[0] + [1] * (index + 1)])
        group.append(dataclasses.replace(session, row=row, score=score if isinstance(score, Score) else Score(score)))
    return group


def ledger_of(rows, *steps):
    """Each step is a list of places with their scores."""
    ledger = Ledger(rows)
    for step, groups in enumerate(steps, 1):
        ledger.record(step, [Draw.of(group_of(rows[place], scores)) for place, scores in groups])
    return ledger


def lines_of(ledger, folder):
    table.write_table(ledger, folder / "ledger.parquet", None)
    return pyarrow.parquet.read_table(folder / "ledger.parquet").to_pylist()


def labels(ledger, solved_above=None):
    return [Solved(kind).label for kind in solved_of(ledger, thresholds_of(ledger, solved_above))]


def test_the_table_tells_which_rows_of_another_file_were_drawn(tmp_path):
    table.write_table(ledger_of(rows_of("abc"), [(0, [0.0]), (2, [1.0])]), tmp_path / "ledger.parquet", None)
    drawn = table.drawn_among(rows_of("cbdc", source="other"), tmp_path / "ledger.parquet")
    assert [row.origin for row in drawn] == ["other, line 1", "other, line 4"]


GROUPS = st.tuples(st.integers(0, 3), st.lists(st.sampled_from([-2.5, 0.0, 0.1, 1.0]), min_size=1, max_size=4))


@settings(max_examples=25)
@given(steps=st.lists(st.lists(GROUPS, max_size=4), min_size=1, max_size=4))
def test_the_table_equals_a_plain_count_and_reads_back_to_the_bit(steps, tmp_path_factory):
    folder = tmp_path_factory.getbasetemp()
    rows = rows_of("aabc")
    ledger = ledger_of(rows, *steps)
    history = {}
    for step, groups in enumerate(steps, 1):
        for place, scores in groups:
            history.setdefault(place, []).append((step, scores))
    lines = lines_of(ledger, folder)
    assert [line["place"] for line in lines] == sorted(history)
    for line in lines:
        groups = [scores for _, scores in history[line["place"]]]
        newest_first = [len(set(scores)) > 1 for scores in [groups[0], *groups][::-1]]
        weights = [*(0.5**age for age in range(1, len(groups) + 1)), 0.5 ** len(groups)]
        expected = {
            "row": rows[line["place"]].origin,
            "key": rows[line["place"]].key,
            "draws": len(groups),
            "varied_draws": sum(len(set(scores)) > 1 for scores in groups),
            "last_step": history[line["place"]][-1][0],
            "mean_score": statistics.fmean(map(statistics.fmean, groups)),
            "first_score": statistics.fmean(groups[0]),
            "last_score": statistics.fmean(groups[-1]),
            "recent_variation": statistics.fmean(newest_first, weights),
            "lowest_mark": min(map(min, groups)),
            "highest_mark": max(map(max, groups)),
            "mean_length": statistics.fmean((len(scores) + 1) / 2 for scores in groups),
            "last_max_length": len(groups[-1]),
        }
        assert {name: line[name] for name in expected} == pytest.approx(expected, abs=1e-5)
    read = table.read_table(folder / "ledger.parquet", rows_of("aabc"), len(steps), has_other_rows=False)
    assert read.entries.tobytes() == ledger.entries.tobytes()

    ledger.rewind(len(steps))
    assert ledger.entries.tobytes() == read.entries.tobytes()
    ledger.rewind(len(steps) - 1)
    assert (ledger.step, ledger.entries.tobytes()) == (len(steps) - 1, ledger_of(rows, *steps[:-1]).entries.tobytes())


@pytest.mark.parametrize(("wrong", "right"), [(0, 1), (-1, 1), (0.1, 1), (0, 10), (1, 5), (-7.3, -0.2), (0.2, 0.9)])
def test_solved_means_the_same_on_any_scale(wrong, right):
    first = [(0, [right, right]), (1, [wrong, wrong]), (2, [wrong, wrong]), (3, [right, wrong]), (4, [wrong, wrong])]
    second = [(0, [right, right]), (1, [wrong, wrong]), (2, [wrong, right]), (3, [right, right]), (4, [right, wrong])]
    ledger = ledger_of(rows_of("abcdef"), first, second, [(4, [wrong, wrong])])
    assert labels(ledger) == ["always", "never", "newly", "sometimes", "sometimes", "undrawn"]
    assert list(ledger_metrics(ledger, None).values()) == [5, 1, 1, 1, 2]
    assert labels(ledger, solved_above=right)[:5] == ["never"] * 5


def test_each_data_source_has_its_own_scale_also_before_it_has_shown_both_ends():
    rows = [*rows_of("a", "failing"), *rows_of("b", "format only"), *rows_of("c", "perfect"), *rows_of("d", "of ten")]
    ledger = ledger_of(rows, [(0, [-1, -1]), (1, [0, 0.1]), (2, [1, 1]), (3, [10, 10])])
    assert labels(ledger) == ["never", "never", "always", "always"]


def test_a_mark_is_the_accuracy_or_the_score_before_its_penalty_and_a_failure_has_none(tmp_path):
    failures = [Score(0.0, dropped=True), Score(0.0, error="raised")]
    groups = [[Score(0.9, {"acc": False})], [Score(0.0, penalty=1.0)], [Score(1.0), *failures], failures]
    lines = lines_of(ledger_of(rows_of("abcd"), list(enumerate(groups))), tmp_path)
    assert [line["solved"] for line in lines] == ["never", "always", "always", "unscored"]
    assert [(line["draws"], line["scored_draws"], line["last_score"]) for line in lines[2:]] == [
        (1, 1, 1),
        (1, 0, None),
    ]


def test_a_group_varies_in_what_dapos_filter_looks_at_and_one_score_does_not_vary():
    [row] = rows_of("a")
    penalised = group_of(row, [Score(0.0, {"acc": False}), Score(-0.5, {"acc": False}, penalty=0.5)])
    assert Draw.of(penalised).has_varied and not Draw.of(penalised, "acc").has_varied
    assert not Draw.of(group_of(row, [1])).has_varied
    assert not Draw.of(group_of(row, [1, Score(0.0, error="raised")])).has_varied


def test_a_row_that_a_policy_made_itself_is_in_no_entry():
    ledger = Ledger(rows_of("a"))
    ledger.record(1, [Draw.of(group_of(rows_of("a")[0], [1.0]))])
    assert not ledger.entries["draws"].any()


@pytest.mark.parametrize(
    ("words", "has_other_rows", "expected"),
    [
        ("abccd", False, [1, 2, 3, 4, 5]),
        ("abccd", True, [1, 2, 0, 0, 5]),
        ("dxbbca", True, [5, 0, 0, 0, 0, 1]),
        ("baccd", False, [2, 1, 0, 0, 5]),  # A data set class that shuffles.
        ("x", True, [0]),
    ],
)
def test_an_entry_never_goes_to_another_prompt(words, has_other_rows, expected, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(table, "_ROWS_AT_ONCE", 2)
    lines_of(ledger_of(rows_of("abccd"), [(place, [place + 1]) for place in range(5)]), tmp_path)
    read = table.read_table(tmp_path / "ledger.parquet", rows_of(words), 1, has_other_rows)
    assert read.entries["last_score"].tolist() == expected
    assert (f"keeps {np.count_nonzero(expected)} of its 5" in caplog.text) == (0 in expected)


def test_the_run_folder_has_the_last_logged_step_after_an_error(tmp_path):
    rows = [*rows_of(["easy", "hard \ud800", "harder" + "!" * 600], "odd \ud800"), *rows_of("x", "other")]
    ledger = Ledger(rows)
    files = LedgerFiles(ledger, TrainerConfig(default_local_dir=str(tmp_path)), last_step=9)
    assert read_summary(tmp_path)["step"] == 0
    for step, groups in enumerate([[(0, [1]), (1, [0]), (2, [0])], [(2, [0])], [(1, [1]), (3, [1])]], 1):
        ledger.record(step, [Draw.of(group_of(rows[place], scores)) for place, scores in groups])
        if step < 3:
            files.log(StepLog(step), [])
    files.close(failed=True)
    summary = read_summary(tmp_path)
    odd, other = summary["sources"]
    assert (summary["step"], odd["rows"], odd["drawn"], other["drawn"]) == (2, 3, 3, 0)
    assert odd["counts"] == {"always": 1, "never": 2, "newly": 0, "sometimes": 0, "unscored": 0}
    assert [(each["prompt"], each["draws"]) for each in odd["examples"]["never"]] == [
        ("harder" + "!" * 494, 2),
        ("hard \ud800", 1),
    ]
    assert pyarrow.parquet.read_table(tmp_path / "ledger.parquet")["draws"].to_pylist() == [1, 1, 2]

    (tmp_path / "ledger.json").write_text(json.dumps(summary | {"format_version": 2}))
    with pytest.raises(LockstepError, match="later version"):
        read_summary(tmp_path)
    assert read_summary(tmp_path / "no run") is None


def test_the_summary_shows_no_ground_truth_for_a_row_without_one(tmp_path):
    ledger = ledger_of([dataclasses.replace(row, ground_truth=None) for row in rows_of("a")], [(0, [0, 0])])
    LedgerFiles(ledger, TrainerConfig(default_local_dir=str(tmp_path)), last_step=1)
    [source] = read_summary(tmp_path)["sources"]
    assert [each["ground_truth"] for each in source["examples"]["never"]] == [""]


def test_a_ledger_and_a_steps_metrics_take_under_100_bytes_a_prompt():
    rows = rows_of(range(20_000))
    tracemalloc.start()
    ledger_metrics(Ledger(rows), None)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * len(rows)


def test_the_files_hold_no_credential(tmp_path, monkeypatch):
    secret = "hf_" + "a1B2" * 9
    monkeypatch.setenv("HF_TOKEN", secret)
    ledger = ledger_of(rows_of([secret], source=secret), [(0, [0, 0])])
    LedgerFiles(ledger, TrainerConfig(default_local_dir=str(tmp_path)), last_step=1)
    for written in (pyarrow.parquet.read_table(tmp_path / "ledger.parquet").to_pylist(), read_summary(tmp_path)):
        assert ", line 1" in str(written) and secret not in str(written)


class Scripted:
    """A launcher whose groups score as `scores_of` says."""

    def __init__(self, stream, ledger, step, scores_of):
        self.step, self.epoch_size, self.ledger = step, len(stream), ledger
        self.draw, self.recall, self.places_in = stream.draw, stream.recall, stream.places_in
        self.scores_of, self.groups = scores_of, []

    def launch(self, rows):
        self.groups += [group_of(row, self.scores_of(row)) for row in rows]

    def take(self, count):
        return self.groups[-count:]


def drawn_by_curriculum(rows, data, steps, scores_of, filters=False, revisit_epochs=10):
    """The places that each step launched."""
    stream, ledger = PromptStream(rows, data, DataPosition()), Ledger(rows)
    inner = Refill(data.train_batch_size, FilterGroupsConfig(True)) if filters else WholeBatch(data.train_batch_size)
    policy = Curriculum(inner, CurriculumConfig(True, revisit_epochs), data)
    drawn = []
    for step in range(1, steps + 1):
        launcher = Scripted(stream, ledger, step, scores_of)
        assert len(policy.fill(launcher, {}).groups) == data.train_batch_size
        ledger.record(step, [Draw.of(group) for group in launcher.groups])
        drawn.append([ledger.place_of(group[0].row) for group in launcher.groups])
    return drawn


def a_fifth_vary(row):
    return [0, int(row.messages[0]["content"]) % 5 == 0]


def test_the_curriculum_tries_every_prompt_then_prefers_those_that_vary_and_revisits_the_rest():
    rows, data = rows_of(range(40)), DataConfig(train_batch_size=4)
    drawn = drawn_by_curriculum(rows, data, 200, a_fifth_vary, revisit_epochs=8)
    plain = PromptStream(rows, data, DataPosition())
    assert [[rows[place] for place in step] for step in drawn[:10]] == [plain.draw(4) for _ in range(10)]
    assert all(len(set(step)) == 4 for step in drawn)
    assert np.mean(np.array(drawn[10:]) % 5 == 0) > 0.6
    for place in range(40):
        steps = [step for step, places in enumerate(drawn) if place in places]
        assert np.diff([*steps, 200]).max() < (8 + 2) * 10


def test_where_nothing_varies_the_curriculum_draws_all_prompts_about_equally():
    drawn = drawn_by_curriculum(rows_of(range(20)), DataConfig(train_batch_size=4), 100, lambda row: [1, 1])
    counts = Counter(np.ravel(drawn).tolist())
    assert len(counts) == 20 and max(counts.values()) < 1.5 * min(counts.values())


def test_a_prompt_with_larger_scores_does_not_crowd_out_the_others():
    rows = rows_of(range(20))
    drawn = drawn_by_curriculum(rows, DataConfig(train_batch_size=4), 20, lambda row: [0, 100 if row is rows[0] else 1])
    assert set(Counter(np.ravel(drawn).tolist()).values()) == {4}


def test_a_prompt_that_has_stopped_varying_gives_way_to_one_that_has_begun():
    rows = rows_of(range(40))
    calls = itertools.count()

    def scores_of(row):
        varying = rows[:8] if next(calls) < 200 else rows[8:16]
        return [0, row in varying]

    drawn = np.array(drawn_by_curriculum(rows, DataConfig(train_batch_size=4), 200, scores_of))
    assert np.mean(drawn[10:50] < 8) > 0.6 and np.mean(drawn[160:] // 8 == 1) > 0.6


def test_the_curriculum_keeps_each_weighted_files_share_even_of_a_file_smaller_than_it():
    rows = [*rows_of([1, 2], "alike"), *rows_of(range(30), "mixed", file=1)]
    data = DataConfig(train_files=("a", "b"), train_weights=(1, 1), train_batch_size=8)
    drawn = np.array(drawn_by_curriculum(rows, data, 40, a_fifth_vary))
    assert ((drawn < 2).sum(axis=1) == 4).all()
    assert np.mean((drawn[10:][drawn[10:] >= 2] - 2) % 5 == 0) > 0.5


def test_the_curriculum_spares_the_refill_most_of_its_rounds():
    drawn = drawn_by_curriculum(rows_of(range(100)), DataConfig(train_batch_size=4), 30, a_fifth_vary, filters=True)
    assert np.mean([len(step) for step in drawn[:4]]) > 12 > 8 > np.mean([len(step) for step in drawn[10:]])
    assert all(len(set(step)) == len(step) for step in drawn)

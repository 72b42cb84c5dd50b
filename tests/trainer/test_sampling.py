"""Mixing files, filtering groups and greedy baselines."""

import dataclasses
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from configs.errors import LockstepError
from configs.schema import DataConfig
from reward.score import Score
from rollout.prompts import Row
from tests.support.sessions import scored
from trainer.collection.variation import is_informative
from trainer.data.stream import DataPosition, PromptStream


def stream(sizes, weights, position=None, **settings):
    rows = [Row(f"{file}/{n}", [], "", None, {}, file=file) for file, size in enumerate(sizes) for n in range(size)]
    files = tuple(f"{file}.jsonl" for file in range(len(sizes)))
    return PromptStream(
        rows, DataConfig(train_files=files, train_weights=weights, **settings), position or DataPosition()
    )


def test_every_batch_has_each_files_share_and_a_file_is_used_up_before_it_repeats():
    mixed = stream([4, 36], (3, 1), train_batch_size=8)
    batches = [mixed.draw(8) for _ in range(18)]
    assert all(Counter(row.file for row in batch) == {0: 6, 1: 2} for batch in batches)
    small, large = ([row.origin for batch in batches for row in batch if row.file == file] for file in (0, 1))
    assert len(set(large)) == 36 and large != sorted(large)
    assert all(len(set(small[at : at + 4])) == 4 for at in range(0, len(small), 4))


@given(st.lists(st.tuples(st.integers(4, 9), st.integers(1, 3)), min_size=1, max_size=3), st.integers(0, 9))
def test_a_mixed_stream_resumes_from_its_position(files, stop):
    sizes, weights = zip(*files, strict=True)
    whole = stream(sizes, weights, train_batch_size=3)
    drawn = [(whole.draw(3), whole.position) for _ in range(12)]
    resumed = stream(sizes, weights, drawn[stop][1], train_batch_size=3)
    assert [resumed.draw(3) for _ in range(stop + 1, 12)] == [prompts for prompts, _ in drawn[stop + 1 :]]


def test_a_file_that_would_never_be_drawn_is_named():
    with pytest.raises(LockstepError, match=r"gives 1.jsonl less than one"):
        stream([5, 5], (1, 0.001))
    with pytest.raises(LockstepError, match=r"1.jsonl has no row left"):
        stream([5, 0], (1, 1))


def group_of(*scores):
    return [dataclasses.replace(scored("a", index, 0), score=score) for index, score in enumerate(scores)]


@pytest.mark.parametrize(
    ("scores", "metric", "expected"),
    [
        ([Score(1.0), Score(0.0)], None, True),
        ([Score(0.0), Score(-0.0)], "seq_reward", False),
        ([Score(1.0, {"acc": True}), Score(0.5, {"acc": 1})], "acc", False),
        ([Score(1.0), Score(0.7, penalty=0.3)], "acc", False),
        ([Score(1.0), Score(0.7, penalty=0.3)], "seq_final_reward", True),
        ([Score(1.0), Score(1.0), Score(0.0, dropped=True), Score(-1.0, error="raised")], None, False),
        ([Score(1.0)], None, True),
    ],
)
def test_which_groups_are_kept(scores, metric, expected):
    assert is_informative(group_of(*scores), metric) == expected


def test_a_metric_that_the_reward_lacks_is_named():
    with pytest.raises(LockstepError, match=r"metric is 'acc', but the reward has only \['seq_reward', 'score'\]"):
        is_informative(group_of(Score(1.0, {"score": 1.0})), "acc")


def test_a_resume_on_other_rows_starts_the_epoch_again(caplog):
    def resumed(words, position):
        rows = [Row(word, [{"role": "user", "content": word}], "", None, {}) for word in words]
        return PromptStream.resumed(rows, DataConfig(train_batch_size=2), position)

    first = resumed("abcd", DataPosition())
    first.draw(2)
    assert resumed("abcd", first.position).batches_left(1) == 1 and not caplog.text
    assert resumed("abce", first.position).batches_left(1) == 2 and "epoch 0 starts again" in caplog.text

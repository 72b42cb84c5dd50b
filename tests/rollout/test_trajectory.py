import copy
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollout.agents.generation import request_seed
from rollout.json_values import to_json_value
from rollout.trajectory import SessionId, Trajectory, output_key, parse_output_key
from trainer.tracking.dumps import read_sessions


@given(st.lists(st.tuples(st.lists(st.integers(0, 9), max_size=4), st.booleans()), max_size=6))
def test_tokens_mask_and_log_probs_stay_aligned(appends):
    trajectory, expected = Trajectory([1]), []
    for tokens, trainable in appends:
        log_probs = [-1.0 - token for token in tokens] if trainable else None
        trajectory.append_response_tokens(tokens, log_probs, trainable=trainable)
        expected += [(token, 1, -1.0 - token) if trainable else (token, 0, 0.0) for token in tokens]
    columns = trajectory.response_ids, trajectory.loss_mask, trajectory.rollout_log_probs or []
    assert list(zip(*columns, strict=True)) == expected


@pytest.mark.parametrize(
    ("log_probs", "trainable", "message"),
    [
        (None, True, "^trainable response tokens require rollout log probabilities$"),
        ([-1.0, -1.0], False, "^non-trainable response tokens should not pass rollout log probabilities$"),
        ([-1.0], True, "2 response tokens but 1 rollout log probabilities"),
    ],
)
def test_a_bad_append_raises_and_changes_nothing(log_probs, trainable, message):
    trajectory = Trajectory([1], [2], [1], [-0.5])
    before = copy.deepcopy(trajectory)
    with pytest.raises(ValueError, match=message):
        trajectory.append_response_tokens([3, 4], log_probs, trainable=trainable)
    assert trajectory == before


def test_a_response_from_elsewhere_may_lack_mask_and_log_probs():
    trajectory = Trajectory([1], [2, 3])
    assert trajectory.loss_mask == [1, 1]
    trajectory.append_response_tokens([4], trainable=False)
    assert (trajectory.response_mask, trajectory.rollout_log_probs) == ([1, 1, 0], None)
    with pytest.raises(ValueError, match="has no rollout log probabilities"):
        trajectory.append_response_tokens([5], [-1.0])


def test_lengths_are_checked_at_the_start_and_on_every_append():
    with pytest.raises(ValueError, match="2 tokens but 1 mask entries"):
        Trajectory([1], [2, 3], [1])
    trajectory = Trajectory([1], [2], [1], [-0.5])
    trajectory.rollout_log_probs.append(-1.0)
    with pytest.raises(ValueError, match="1 tokens but 2 log probabilities"):
        trajectory.append_response_tokens([3], trainable=False)


def test_every_request_has_a_seed_of_its_own():
    sessions = [SessionId(uid, index) for uid in ("1-0", "1-1", "2-0") for index in range(12)]
    seeds = {request_seed(seed, session) for seed in (0, 1) for session in sessions}
    assert len(seeds) == 72 and all(0 <= seed < 2**63 for seed in seeds)


@given(st.lists(st.tuples(st.lists(st.integers(0, 9), max_size=3), st.booleans()), max_size=6))
def test_top_p_sets_stay_aligned_and_masked_tokens_have_none(appends):
    trajectory, expected = Trajectory([1]), []
    for tokens, trainable in appends:
        log_probs, sets = ([0.0] * len(tokens), [[token, 10] for token in tokens]) if trainable else (None, None)
        trajectory.append_response_tokens(tokens, log_probs, trainable=trainable, top_p_sets=sets)
        expected += sets or [None] * len(tokens)
    assert to_json_value(trajectory.top_p_sets) == (expected if any(expected) else None)


@pytest.mark.parametrize(
    ("first", "options", "message"),
    [
        ([[5]], {"log_probs": [0.0]}, "either all"),
        (None, {"log_probs": [0.0], "top_p_sets": [[6]]}, "either all"),
        ([[5]], {"log_probs": [0.0], "top_p_sets": []}, "1 response tokens but 0 top-p sets"),
        ([[5]], {"trainable": False, "top_p_sets": [[6]]}, "should not pass top-p sets"),
    ],
)
def test_a_bad_append_of_top_p_sets_changes_nothing(first, options, message):
    trajectory = Trajectory([1])
    trajectory.append_response_tokens([5], [0.0], top_p_sets=first)
    before = copy.deepcopy(trajectory)
    with pytest.raises(ValueError, match=message):
        trajectory.append_response_tokens([6], **options)
    assert trajectory == before


@given(st.text(min_size=1) | st.just("a_1_2"), st.integers(0, 99), st.integers(0, 99))
def test_a_key_names_its_session_and_output_whatever_the_uid(uid, session, index):
    assert parse_output_key(output_key(SessionId(uid, session), index)) == ((uid, session), index)


def test_a_dump_is_read_by_session_in_numeric_order(tmp_path):
    keys = ["my_uid_0_10", "odd", "my_uid_0_9", "my_uid_1_0", "odd_1", "odd_x_1"]
    (tmp_path / "1.jsonl").write_text("".join(json.dumps({"uid": key}) + "\n" for key in keys))
    sessions = [[line["uid"] for line in lines] for lines in read_sessions(tmp_path / "1.jsonl").values()]
    assert sessions == [["my_uid_0_9", "my_uid_0_10"], ["my_uid_1_0"], ["odd"], ["odd_1"], ["odd_x_1"]]

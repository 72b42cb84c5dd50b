"""What a run's inputs come to, before any model loads."""

import json

import pytest

from configs.errors import LockstepError
from reward.score import CannotScore
from tests.support.command import toy_settings
from tests.support.inputs import inputs_with
from tests.support.sessions import config_with

KEY = "reward.reward_model"


@pytest.fixture
def load(tiny_model, reward_model, tmp_path):
    base = toy_settings(tmp_path, tiny_model())
    del base["reward.custom_reward_function.path"]

    def load(kind, settings):
        model = {f"{KEY}.enable": True, f"{KEY}.model_path": reward_model(kind)} if kind else {}
        return inputs_with(config_with(base | model | settings))

    return load


def test_a_judge_takes_the_whole_of_a_long_response(load):
    settings = {"reward.judge.template": "'{prompt} {response}'", "data.max_response_length": 3000}
    spec = load("judge", settings | {f"{KEY}.rollout.response_length": 64}).reward.models[KEY]
    ids = spec.encode([{"role": "user", "content": "row 2 x x " + "a" * 3000}])
    assert spec.fit(ids) == (ids, False, ())
    cutting = load("judge", settings | {f"{KEY}.truncation": "auto"}).reward.models[KEY]
    assert len(cutting.fit(ids).ids) == 2048
    with pytest.raises(LockstepError, match=r"line 3: the judge takes 2048 tokens.* up to 3000 more"):
        load("judge", settings)


def test_what_cannot_fit_a_classifier_is_refused_or_fails_unless_a_cut_was_chosen(load):
    settings = {f"{KEY}.label": "good", "data.max_response_length": 30}
    with pytest.raises(LockstepError, match=r"takes 32 tokens.*on_error=drop"):
        load("encoder", settings)
    with pytest.raises(CannotScore, match="takes 32 tokens"):
        load("encoder", settings | {"reward.on_error": "drop"}).reward.models[KEY].fit([5] * 33)
    assert load("encoder", settings | {f"{KEY}.truncation": "left"}).reward.models[KEY].fit([5] * 33).truncated


def test_no_split_keeps_a_row_with_an_empty_ground_truth(load, tmp_path):
    rows = [{"prompt": "a", "data_source": "lighteval/MATH", "reward_model": {"ground_truth": t}} for t in ("1", "")]
    (path := tmp_path / "math.jsonl").write_text("\n".join(map(json.dumps, rows)))
    inputs = load(None, {"data.train_files": path, "data.val_files": path, "data.train_batch_size": 1})
    assert [row.ground_truth for row in inputs.train_rows + inputs.val_rows] == ["1", "1"]

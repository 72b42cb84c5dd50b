"""From settings to scorers, and from their outcomes to a reward, metrics and advantages."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from configs.components import components_of
from configs.compose import compose, load_config
from configs.errors import LockstepError
from configs.schema import AlgorithmConfig
from reward.combine import combine
from reward.plan import ACCURACY, RewardPlan
from reward.score import Score, ScoreFailure
from reward.verifiers import boxed
from tests.support.rewards import checked_config, row, scorers
from tests.support.sessions import scored
from trainer.collection.metrics.sessions import session_metrics
from trainer.collection.metrics.validation import validation_metrics
from trainer.learning import advantages
from trainer.learning.experience import Experience

MODEL = {"reward.reward_model.enable": True, "reward.reward_model.model_path": "m"}
ENGINE = "reward.reward_model.rollout"
SIZES = {
    f"{ENGINE}.name": "vllm",
    f"{ENGINE}.tensor_model_parallel_size": 2,
    f"{ENGINE}.data_parallel_size": 3,
    f"{ENGINE}.pipeline_model_parallel_size": 2,
}
OWN_POOL = {"reward.reward_model.enable_resource_pool": True}
JUDGE = {"reward.judge.template": "'{response}'"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reward.reward_model.inference.name": "vllm"}, r"now called rollout: use reward.reward_model.rollout.name"),
        ({"reward.reward_model.enable": True}, "model_path is not set"),
        ({**MODEL, **SIZES, "trainer.n_gpus_per_node": 8}, r"needs 12 devices .* has 8 .*trainer.n_gpus_per_node"),
        ({**MODEL, **SIZES, **OWN_POOL}, r"needs 12 devices .* has 1 .*reward.reward_model.n_gpus_per_node"),
        ({**MODEL, **OWN_POOL, "reward.reward_model.nnodes": 0}, "each of 0 node"),
        ({**MODEL, f"{ENGINE}.data_parallel_size": 2}, "one replica per device"),
        ({**MODEL, f"{ENGINE}.load_format": "dummy"}, "random weights"),
        *[
            ({**MODEL, f"{ENGINE}.{name}": value}, f"{ENGINE}.{name}")
            for name, value in {
                "quantization_config_file": "q.json",
                "mtp.enable": True,
                "disaggregation.enabled": True,
            }.items()
        ],
        ({"reward.on_error": "skip"}, "must be one of raise, drop or a number"),
        ({"reward.reward_kwargs.overlong_buffer_cfg.enable": True}, "needs reward.reward_manager.name=dapo"),
        (JUDGE, "reward.judge has no model"),
        ({**JUDGE, **MODEL, "reward.judge.extra_body.seed": 1}, "extra_body are for a URL"),
        ({**JUDGE, "reward.judge.url": "'http://me:pw@127.0.0.1/v1'"}, "hold no password"),
        ({**JUDGE, **MODEL, "reward.judge.pattern": "'(a'"}, "not a regular expression"),
        ({**JUDGE, **MODEL, "reward.judge.choices.good": 1}, "needs a reward.judge.pattern"),
        ({**JUDGE, "reward.custom_reward_function.path": "r.py"}, "Only one of"),
        ({"reward.components.a.weight": 2}, "reward.components.a.type is not set"),
        ({"reward.components.a.wieght": 2}, r"Did you mean reward.components.a.weight\?"),
        ({"reward.components.acc.type": "builtin"}, "the name labels its metrics"),
        ({"reward.components.a": "{type:builtin,function:{path:r.py}}"}, "a.function does nothing"),
        ({"reward.components.a.type": "reward_model"}, "a.reward_model.model_path is not set"),
        ({**MODEL, "reward.components.a.type": "builtin"}, "no scorer would use that model"),
    ],
)
def test_settings_that_cannot_work(settings, message):
    with pytest.raises(LockstepError, match=message):
        checked_config(settings)


def test_every_engine_key_loads_and_n_survives_a_round_trip(tmp_path):
    tree = compose([], str(Path(__file__).parent), "every_engine_key").tree
    OmegaConf.save(tree, tmp_path / "saved.yaml")
    config = load_config([], str(tmp_path), "saved")
    assert config.reward.reward_model.rollout.n == 3
    assert type(config.reward.reward_model.rollout) is type(config.actor_rollout_ref.rollout)


def test_rows_and_models_are_checked_before_anything_starts(reward_model):
    def plan(settings, *rows):
        return RewardPlan.of(checked_config(settings).reward, [], rows)

    def model(kind):
        return {**MODEL, "reward.reward_model.model_path": reward_model(kind)}

    only_math = {"reward.components.a": "{type:builtin,data_sources:[openai/*]}"}
    for settings, own_row, message in [
        (only_math, row(source="other"), "row hi: none of reward.components covers the data source 'other'"),
        ({}, row(source="searchR1_nq", truth=5), "row hi: the built-in scorer cannot use"),
        (model("encoder"), row(), "label must name one of the model's labels, bad, good, odd"),
        (model("decoder") | SIZES | {f"{ENGINE}.name": "sglang"}, row(), "classifiers have no pipeline stages"),
        (model("judge"), row(), "is a generative model"),
        (model("decoder") | JUDGE, row(), "needs a generative model"),
        (JUDGE | {"reward.judge": "{url:http://127.0.0.1/v1,model:m,api_key_env:UNSET}"}, row(), "api_key_env must"),
    ]:
        with pytest.raises(LockstepError, match=message):
            plan(settings, own_row)
    gsm8k = row(source="openai/gsm8k")
    by_model = plan(model("decoder"), gsm8k, row())
    cases = [(gsm8k, True), (gsm8k, False), (row(), True), (row(source="openai/gsm8k", truth=None), True)]
    assert [ACCURACY in by_model.components_for(*case) for case in cases] == [True, False, False, False]
    with_function = plan(model("decoder") | {"reward.custom_reward_function.path": "mine.py"}, gsm8k)
    assert ACCURACY in with_function.components_for(gsm8k, True)


def test_a_row_with_an_empty_ground_truth_is_left_out_and_counted(caplog):
    good = [row(source="lighteval/MATH")] * 4
    empty = [row(source="lighteval/MATH", truth=""), row(source="openai/gsm8k", truth=" ")]
    empty += [row(source="searchR1_nq", truth={"target": []})]
    plan = RewardPlan.of(checked_config({}).reward, empty + good, [])
    assert plan.answerable(empty + good) == good and "3 of 7 row(s) have an empty ground truth" in caplog.text
    assert plan.answerable(empty, lambda row: True) == empty and not any(map(plan.can_score, empty))
    with pytest.raises(LockstepError, match=r"Fill in reward_model\.ground_truth"):
        plan.answerable(empty)
    for template, kept in [("{response}", empty + good), ("{response} {ground_truth}", good)]:
        judge = {"reward.judge": "{url:http://127.0.0.1/v1,model:m}", "reward.judge.template": f"'{template}'"}
        assert RewardPlan.of(checked_config(judge).reward, empty + good, []).answerable(empty + good) == kept
    assert [boxed.compute_score(reply, "")["score"] for reply in ("", r"\boxed{}", r"\boxed{1}")] == [0, 0, 0]


def test_built_in_scorers_go_by_source_and_code_needs_a_sandbox(local_ray, bubblewrap):
    code = row(source="apps", truth=json.dumps({"inputs": ["2", "3"], "outputs": ["4", "7"]}))
    gsm8k = row(source="openai/gsm8k", truth="1000")
    with scorers(checked_config({}), rows=[code, gsm8k]) as running:
        assert running.score(["```python\nprint(2 * int(input()))\n```"], code)[0].value == 0.5
        assert [score.extras["acc"] for score in running.score(["#### 1,000.", "#### 100"], gsm8k)] == [True, False]
    no_service = checked_config({"reward.sandbox_fusion": "{url:http://127.0.0.1:9/run_code,max_retries:0}"})
    with pytest.raises(LockstepError, match=r"reward\.sandbox_fusion\.url"), scorers(no_service, rows=[code]):
        pass


def test_a_verifier_is_told_the_question_and_whether_the_response_was_cut_off(local_ray):
    ordered = row("List the roots in decreasing order.", "math_dapo", "9, 5, 3")
    unordered = row("Find all roots.", "math_dapo", "9, 5, 3", question="In decreasing order.")
    cut_off = row("Find all roots.", "math_dapo", "9, 5, 3", stop_reason="finish_length")
    with scorers(checked_config({"reward.num_workers": 1}), rows=[ordered]) as run:
        response = "Answer: 3, 5, 9\n" + "That is all. " * 30
        assert [run.score([response], each)[0].value for each in (ordered, unordered, cut_off)] == [-1, 1, -1]


@pytest.mark.slow
def test_the_cases_of_a_code_problem_may_together_take_longer_than_the_reward_timeout(local_ray, bubblewrap):
    problem = row(source="apps", truth={"inputs": [""] * 12, "outputs": [""] * 12})
    with scorers(checked_config({"reward.num_workers": 1, "reward.timeout": 0.1}), rows=[problem]) as run:
        assert run.score(["```python\nimport time; time.sleep(0.2)\n```"], problem)[0].value == 1


def two_components(**settings):
    both = {"reward.components": "{a:{type:builtin,weight:2},b:{type:builtin,weight:-0.5}}"}
    config = checked_config(both | {f"reward.{key}": value for key, value in settings.items()}).reward
    return config, *components_of(config)


def test_components_are_weighted_and_each_is_logged():
    config, a, b = two_components()
    score = combine([(a, Score(3, {"score": 3, "n": 1})), (b, Score(1, {"acc": True, "pred": "7"}, True))], 9, config)
    extras = {"a": 3, "a/n": 1, "b": 1, "b/acc": True, "b/pred": "7", "acc": True, "pred": "7"}
    assert score == Score(5.5, extras, truncated=True)


@pytest.mark.parametrize(("on_error", "value", "dropped"), [("drop", 0, True), (-2, -2, False)])
def test_one_failed_component_fails_the_sample(on_error, value, dropped):
    config, a, b = two_components(on_error=on_error)
    score = combine([(a, Score(3)), (b, ScoreFailure("broke."))], 9, config)
    assert score == Score(value, {"a": 3}, error="the reward component b broke.", dropped=dropped)


def test_a_later_components_accuracy_does_not_stand_in_for_a_failed_ones():
    config, a, b = two_components(on_error="drop")
    assert combine([(a, ScoreFailure("broke.")), (b, Score(1, {"acc": True}))], 9, config).extras == {
        "b": 1,
        "b/acc": True,
    }


def test_two_files_whose_siblings_share_a_name_are_refused(tmp_path, user_code):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "shared_name.py").write_text(f"OWNER = {name!r}")
        (tmp_path / name / f"main_{name}.py").write_text("from shared_name import OWNER")
    assert user_code.import_module(str(tmp_path / "a/main_a.py"), "key").OWNER == "a"
    with pytest.raises(LockstepError, match=r"would import .*a/shared_name.py in place of .*b/shared_name.py"):
        user_code.import_module(str(tmp_path / "b/main_b.py"), "key")


@pytest.mark.parametrize(("length", "penalty"), [(1, 0), (60, 0), (61, 0.05), (80, 1), (100, 2)])
def test_the_overlong_penalty(length, penalty):
    buffer = {"reward.reward_kwargs.overlong_buffer_cfg": "{enable:true,len:40,penalty_factor:2,log:true}"}
    config = checked_config({**buffer, "reward.reward_manager.name": "dapo", "data.max_response_length": 100}).reward
    score = combine([(components_of(config)[0], Score(1, {"score": 1, "acc": True}))], length, config)
    assert score.value == pytest.approx(1 - penalty)
    assert score.extras == {"score": 1, "acc": True, "overlong_reward": -penalty, "overlong": penalty > 0}


def failed(session, dropped=True):
    return dataclasses.replace(session, score=Score(0.0, error="broke", dropped=dropped))


def test_a_dropped_session_has_no_action_and_is_out_of_its_baseline():
    def grpo(sessions):
        experience = Experience.of(sessions)
        return advantages.grpo(experience.session_rewards(experience.rewards_before_kl()), AlgorithmConfig())

    kept = [scored("a", 0, 4.0), scored("a", 2, 5.0)]
    with_failure = [kept[0], failed(scored("a", 1, 0)), kept[1]]
    np.testing.assert_array_equal(grpo(with_failure), grpo(kept))
    assert len(grpo([kept[0], failed(scored("a", 1, 0), dropped=False), kept[1]])) == 6
    metrics = session_metrics(with_failure, 9, 9)
    assert (metrics["reward/failed/count"], metrics["reward/failed/ratio"]) == (1, 1 / 3)


@given(
    st.lists(st.tuples(st.sampled_from([-3.0, -1.0, 0.0, 1.0]), st.booleans()), min_size=4, max_size=4), st.booleans()
)
def test_a_validation_score_is_never_above_that_of_the_samples_that_were_scored(samples, dropped):
    sessions = [scored(str(i), 0, value, extras={"acc": value > 0}) for i, (value, _) in enumerate(samples)]
    fails = [failing for _, failing in samples]
    metrics = validation_metrics(
        [failed(each, dropped) if fail else each for each, fail in zip(sessions, fails, strict=True)]
    )
    assert metrics["eval/toy/reward/failed/count"] == sum(fails)
    if values := [value for value, failing in samples if not failing]:
        assert metrics["val-core/toy/acc/mean@1"] == sum(value > 0 for value in values) / 4
        assert metrics["val-aux/toy/reward/mean@1"] <= np.mean(values) + 1e-9
    elif dropped:
        assert not any(name.startswith("val-core") for name in metrics)


def test_a_huge_or_cyclic_result_follows_on_error_and_names_its_row(local_ray, tmp_path):
    (path := tmp_path / "odd.py").write_text(
        "def compute_score(solution_str, **others):\n"
        "    result = {'score': 10**309 if solution_str == 'huge' else 1}\n"
        "    result['more'] = result if solution_str == 'cyclic' else 10**309\n"
        "    return result\n"
    )
    settings = {"reward.custom_reward_function.path": path, "reward.num_workers": 1}
    with scorers(checked_config(settings | {"reward.on_error": -1})) as running:
        assert [score.value for score in running.score(["huge", "cyclic", "extra"])] == [-1, -1, 1]
    with scorers(checked_config(settings)) as running, pytest.raises(ExceptionGroup) as caught:
        running.begin(["cyclic"])
    assert caught.group_contains(LockstepError, match="row hi: .* cannot be stored")

"""What a function's parameters ask for, and the checks of that against the rows."""

import dataclasses
import functools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from configs.errors import LockstepError
from configs.schema import RewardFunctionConfig
from configs.user_code import UserCode
from reward.calls.fitting import check_functions
from reward.calls.signature import SESSION_NAMES, VERL_NAMES, signature_of
from reward.functions import UserFunction
from reward.plan import RewardPlan
from reward.score import Sample
from reward.scoring import Moment, Scoring
from tests.support.rewards import checked_config, row, session

ROW = dataclasses.replace(row(), columns={"rubric": "kind", "score": 5, "split": "published", "tests": "large"})


def prepared(function, rows=(ROW,), **keys):
    """The checks, and then the function's caller."""
    with UserCode.given(reward=function).in_use() as code:
        own = {f"reward.custom_reward_function.{key}": value for key, value in keys.items()}
        plan = RewardPlan.of(checked_config(code.settings() | own).reward, rows, [])
        traits = {key: each.load(code).traits for key, each in plan.functions.items()}
    check_functions(plan, traits, rows)
    return plan.caller(plan.components[0], traits)


def shipped(function, moment=None, **keys):
    scoring = Scoring(ROW, session("7"), Sample("toy", "7", "7", {}), moment or Moment(1, False), [])
    [call] = prepared(function, **keys).calls([[scoring]])
    return call.arguments


def test_a_function_of_verls_gets_what_it_always_got(caplog):
    def with_own_settings(solution_str, ground_truth, score=1.0, prompt="Judge this", **kwargs): ...

    assert tuple(shipped(lambda **kwargs: 0)) == VERL_NAMES and not caplog.text
    assert tuple(shipped(with_own_settings)) == VERL_NAMES
    assert "parameter prompt has a default" in caplog.text and "To get the row's score" in caplog.text


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.sets(st.sampled_from([*VERL_NAMES, *SESSION_NAMES, "rubric", "tests"])), st.sampled_from(["", "=None"]))
def test_exactly_what_is_named_is_shipped(names, default):
    names.add("solution_str")
    signature = signature_of(eval(f"lambda {', '.join(name + default for name in sorted(names))}: 0"), ())
    caller = dataclasses.replace(plain_caller(), signature=signature)
    [call] = caller.calls([[Scoring(ROW, session("7"), Sample("toy", "7", "7", {}), Moment(1, False), [])]])
    assert call.arguments.keys() == names


@functools.cache
def plain_caller():
    return prepared(lambda solution_str: 0)


def test_a_column_wins_a_name_only_in_trls_signature():
    assert shipped(lambda solution_str, split: 0)["split"] == "train"
    assert shipped(lambda completions, split, step: 0, Moment(3, True)) == {
        "completions": [[{"role": "assistant", "content": "7"}]],
        "split": ["published"],
        "step": [3],
    }
    assert shipped(lambda solution_strs, rubric: 0) == {"solution_strs": ["7"], "rubric": ["kind"]}


def test_a_row_that_lacks_such_a_column_gets_none_and_not_the_sessions_value():
    caller = prepared(lambda completions, split: 0, [ROW, row()])
    [call] = caller.calls([[Scoring(row(), session("7"), Sample("toy", "7", "7", {}), Moment(1, False), [])]])
    assert call.arguments["split"] == [None]


def test_a_reward_that_the_files_own_scorers_leave_idle_is_named(caplog):
    rows = [dataclasses.replace(ROW, scorer="gsm8k")]
    RewardPlan.of(checked_config({}).reward, rows, [])
    assert not caplog.text
    prepared(lambda solution_str: 0, rows)
    assert "so the reward function scores no row" in caplog.text


def test_the_settings_can_fill_a_parameter_and_choose_the_signature():
    assert shipped(lambda solution_str, step: 0, **{"reward_kwargs.step": 2}).keys() == {"solution_str"}
    assert {"completions", "completion_ids", "rubric"} <= shipped(lambda **kwargs: 0, signature="trl").keys()
    assert "completion_ids" not in shipped(lambda completions, **kwargs: 0, Moment(1, True, has_token_ids=False))


def test_a_decorator_is_seen_through_unless_it_has_parameters_of_its_own():
    def inner(completions, client): ...

    @functools.wraps(inner)
    def injecting(*args, **kwargs): ...

    @functools.wraps(inner)
    def adapting(solution_str): ...

    assert shipped(injecting).keys() == {"completions"} and shipped(adapting).keys() == {"solution_str"}


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda completions, rubrik, **kwargs: 0, "row hi: .* parameter rubrik, but no row .* Did you mean rubric"),
        (lambda solution_str, groundtruth: 0, "Did you mean ground_truth"),
        (lambda response, answer: 0, r"set .*reward_kwargs.answer, .*reward_kwargs.response. If it is meant to score"),
        (lambda: 1, "but it gave a int"),
        (lambda: 1 / 0, "(?s)That failed.*ZeroDivisionError"),
        (max, "reward= has max, whose parameters cannot be read"),
        ([len, max], "reward= has max"),
        ([], "reward= is empty"),
        ([len, "org/model"], "holds a str. Name a reward model"),
        ([(len, "heavy")], "gives len a weight that is a str"),
        ({"a.b": len}, "has the name 'a.b'"),
        (3, "reward= must be a function, or a list"),
    ],
)
def test_a_function_that_cannot_be_called_is_refused_with_the_fix(function, message):
    with pytest.raises(LockstepError, match=message):
        prepared(function)


def test_a_built_in_that_the_settings_name_is_refused(user_code):
    with pytest.raises(LockstepError, match="key: the parameters of max cannot be read"):
        UserFunction("key", RewardFunctionConfig("pkg://builtins", "max")).load(user_code)


def test_rows_that_lack_a_named_column_are_counted(caplog):
    prepared(lambda completions, rubric: 0, [ROW, row("other")])
    assert "1 of 2 rows have no column rubric, first row other" in caplog.text


def test_only_a_function_that_takes_the_ground_truth_needs_its_column():
    rows = [dataclasses.replace(ROW, ground_truth=None, ground_truth_problem="the column is missing.")]
    prepared(lambda completions, **columns: 0, rows)
    prepared(lambda messages, rubric: 0, rows)
    for function in (lambda solution_str, **kwargs: 0, lambda completions, ground_truth: 0):
        with pytest.raises(LockstepError, match="row hi: the column is missing"):
            prepared(function, rows)
    with pytest.raises(LockstepError, match="row hi: the column is missing"):
        RewardPlan.of(checked_config({}).reward, [dataclasses.replace(rows[0], data_source="math")], [])


def test_a_given_list_becomes_components_with_names_of_their_own():
    def reward(completions): ...

    code = UserCode.given(reward=[(lambda completions: 0, 0.5), lambda solution_str: 0, functools.partial(reward)])
    components = checked_config(code.settings()).reward.components
    assert {name: each.weight for name, each in components.items()} == {"lambda": 0.5, "lambda_2": 1, "reward_2": 1}
    assert code.function(components["reward_2"].function.path, "key").func is reward

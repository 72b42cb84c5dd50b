"""Functions with TRL's signature, and those that see the session, in real scoring processes."""

import dataclasses

import pytest

from configs.errors import LockstepError
from reward.plan import RewardPlan
from reward.scoring import Moment, RunLength
from tests.support import trl_rewards
from tests.support.manual import block
from tests.support.rewards import checked_config, row, scorers, session

FUNCTIONS = """
import asyncio, math, os, time

def echo(prompts, completions, trainer_state, log_extra, log_metric, **columns):
    log_extra("seen", [dict(zip(["prompt", "completion", *columns], each))
                       for each in zip(prompts, completions, *columns.values())])
    log_extra("state", [vars(trainer_state)] * len(prompts))
    log_metric("acc", len(prompts))
    log_metric("acc", 0)
    return (len(tests.pop()) if tests else 0 for tests in columns["tests"])

def sometimes(completions):
    return [{"none": None, "nan": math.nan}.get(each[0]["content"], 1) for each in completions]

def odd(completions, log_extra):
    text = completions[0][0]["content"]
    if text == "crash":
        os._exit(1)
    if text == "log":
        log_extra("few", [1])
    time.sleep(600 * (text == "hang"))
    return {"short": [1], "inf": [math.inf, 2]}.get(text, [1, 2])

class Meeting:
    def __init__(self, groups):
        self.awaited = groups

    async def __call__(self, completions, **columns):
        self.awaited -= 1
        while self.awaited > 0:
            await asyncio.sleep(0.01)
        return [len(completions)] * len(completions)

def whole(completions, **columns):
    return [len(completions)] * len(completions)

def seeing(prompt, messages, columns, tests, step, split, num_tokens, response_ids, group, group_index):
    return {"score": 0, **locals()}
"""
CALL = {"id": "1", "type": "function", "function": {"name": "search", "arguments": {"for": "x"}}}
DIALOGUE = [
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "name": "search", "tool_call_id": "1", "content": "found"},
    {"role": "assistant", "content": "done"},
]


def row_of(source, **fields):
    return dataclasses.replace(row(source=source), **fields)


ROWS = {name: row_of(name) for name in ("sometimes", "summed", "logged", "meeting", "whole", "odd")}
ROWS["chat"] = row_of("echo", columns={"tests": ["abc"], "completion": "published"})
ROWS["text"] = row_of("echo", columns={"level": 2}, is_plain_text=True)
ROWS["manual"] = row_of("manual", columns={"answer": "7"})
ROWS["seeing"] = row_of("seeing", columns={"tests": [1]})


def component(path, name, *sources, kind="function", weight=1, **kwargs):
    key = f"reward.components.{name}_{len(sources)}"
    own = {f"function.reward_kwargs.{each}": value for each, value in kwargs.items()}
    own |= {"type": kind, "weight": weight, "data_sources": f"[{','.join(sources)}]"}
    return {f"{key}.{each}": value for each, value in {**own, "function.path": path, "function.name": name}.items()}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    (path := tmp_path_factory.mktemp("trl") / "functions.py").write_text(FUNCTIONS + block("# my_trl_reward.py"))
    return path


@pytest.fixture(scope="module")
def running(local_ray, path):
    settings = {"reward.num_workers": 1, "reward.on_error": "drop", "reward.timeout": 60}
    settings |= component(path, "echo", "echo") | component(path, "seeing", "seeing") | component(path, "odd", "odd")
    settings |= component(path, "sometimes", "sometimes", "summed", "logged", weight=2)
    settings |= component(path, "Meeting", "meeting", groups=3) | component(path, "exact_match", "manual")
    settings |= component(path, "whole", "whole", kind="batch_function")
    settings |= component(path, "whole", "summed", "unused", weight=0.5)
    settings |= component(path, "whole", "logged", "unused", "unused", weight=0)
    own = [row_of("toy", scorer=scorer) for scorer in (f"{path}:sometimes", "gsm8k", "whole_2")]
    with scorers(checked_config(settings), rows=[*ROWS.values(), *own]) as running:
        yield running


def test_a_call_has_what_trls_trainer_passes(running):
    observed = [{"role": "user", "content": "hi, you see a door"}]
    groups = [(ROWS["chat"], ["ab", session("c", messages=DIALOGUE, prompt=observed)]), (ROWS["text"], ["d"])]
    first, second, text = running.score_groups(groups, Moment(6, False, RunLength(10, 4)))
    assert first.extras["echo_1/seen"] == {
        "prompt": [{"role": "user", "content": "hi"}],
        "completion": [{"role": "assistant", "content": "ab"}],
        "completion_ids": [97, 98],
        "tests": [],
        "level": None,
        "answer": None,
    }
    assert (second.extras["echo_1/seen"]["prompt"], second.extras["echo_1/seen"]["completion"]) == (observed, DIALOGUE)
    seen = {"prompt": "hi", "completion": "d", "completion_ids": [100], "tests": None, "level": 2, "answer": None}
    assert text.extras["echo_1/seen"] == seen
    assert [first.value, second.value] == [3, 3], "each has its own copy of the row"
    state = {"global_step": 5, "max_steps": 10, "epoch": 1.25, "num_train_epochs": 3}
    assert state.items() <= first.extras["echo_1/state"].items()
    assert (first.extras["echo_1/metric/acc"], text.extras["echo_1/metric/acc"]) == (1, 0.5)
    assert "acc" not in first.extras


def test_the_manuals_function(running):
    scores = running.score_groups([(ROWS["manual"], [" 7", "8"]), (row_of("manual"), ["7"])])
    assert [score.value if score.applies else None for score in scores] == [1, 0, None]


def test_none_leaves_out_a_component_and_no_score_is_made_up(running):
    texts = ["yes", "none", "nan"]
    scores = running.score_groups([(ROWS[name], texts) for name in ("sometimes", "summed", "logged")])
    assert [score.value if score.applies else None for score in scores] == [2, None, None, 3.5, 1.5, 1.5, 2, None, None]
    assert all(score.dropped != score.applies and score.error is None for score in scores)
    assert scores[4].extras == {"sometimes_3": None, "whole_2": 3}


def test_an_environments_grade_is_added_and_can_stand_alone(running):
    graded = [session(text, grade=0.25) for text in ("yes", "none")]
    scores = running.score_groups([(ROWS["sometimes"], graded), (row(source="uncovered"), graded[:1])])
    assert [(score.value, score.dropped) for score in scores] == [(2.25, False), (0.25, False), (0.25, False)]


def test_a_call_holds_a_group_without_its_failed_sessions_or_the_whole_batch(running):
    failed = dataclasses.replace(session(""), trajectories=[], error="broke")
    groups = [["a", "b", "c"], ["a", failed, "c"], [failed], ["a"]]
    by_group = running.score_groups([(ROWS["meeting"], group) for group in groups])
    assert [None if score.dropped else score.value for score in by_group] == [3, 3, 3, 2, None, 2, None, 1]
    at_once = running.score_groups([(ROWS["whole"], group) for group in groups])
    assert [score.value for score in at_once if not score.dropped] == [6] * 6


def test_a_bad_result_fails_its_own_call_or_sample(running):
    scores = running.score_groups([(ROWS["odd"], [text, "b"]) for text in ("short", "log", "inf", "good")])
    reasons = ["not a list of 2"] * 2 + ["log_extra 1 values of 'few'"] * 2 + ["must be a finite number"]
    assert all(reason in score.error for reason, score in zip(reasons, scores, strict=False))
    assert [score.value for score in scores[5:]] == [2, 1, 2]


@pytest.mark.slow
def test_a_call_that_hangs_or_crashes_fails_its_own_group(local_ray, path):
    settings = {"reward.num_workers": 1, "reward.on_error": -1, "reward.timeout": 3} | component(path, "odd", "odd")
    with scorers(checked_config(settings), rows=[ROWS["odd"]]) as running:
        scores = running.score_groups([(ROWS["odd"], [text, "b"]) for text in ("hang", "crash", "good")])
    assert [score.value for score in scores] == [-1, -1, -1, -1, 1, 2]
    assert "reward.timeout=3 s" in scores[1].error and "ended its process" in scores[3].error


def test_a_function_sees_the_session_by_naming_its_parts(running):
    _, score = running.score_groups([(ROWS["seeing"], ["a", session("bc", messages=DIALOGUE)])], Moment(4, True))
    seen = {name.partition("/")[2]: value for name, value in score.extras.items() if "/" in name}
    assert [(each["solution_str"], each["num_tokens"]) for each in seen.pop("group")] == [("a", 1), ("bc", 2)]
    assert seen == {
        "prompt": [{"role": "user", "content": "hi"}],
        "messages": DIALOGUE,
        "columns": {"tests": [1]},
        "tests": [1],
        "step": 4,
        "split": "val",
        "num_tokens": 2,
        "response_ids": [98, 99],
        "group_index": 1,
    }


def test_a_function_of_tokens_is_refused_for_sessions_that_have_none(running):
    with pytest.raises(LockstepError, match="seeing_1 reads the response's tokens"):
        running.score_groups([(ROWS["seeing"], ["a"])], Moment(1, True, has_token_ids=False))


def test_a_files_own_scorer_scores_its_rows_alone(running, path):
    groups = [
        (row_of("odd", scorer=scorer), ["#### 7", "none"]) for scorer in (f"{path}:sometimes", "gsm8k", "whole_2")
    ]
    assert [score.value if score.applies else None for score in running.score_groups(groups)] == [1, None, 1, 0, 1, 1]
    with pytest.raises(LockstepError, match=r"row hi: its file names the scorer 'gsm9k', .* \(gsm8k, "):
        RewardPlan.of(checked_config({}).reward, [row_of("toy", scorer="gsm9k")], [])


@pytest.mark.extended
def test_every_reward_of_trls_own_scores_as_in_its_trainer(local_ray):
    import trl.rewards

    names = list(trl_rewards.REWARDS)
    assert set(names) == {name for name in dir(trl.rewards) if callable(getattr(trl.rewards, name)) and name[0] != "_"}
    texts = [r"\boxed{\frac{1}{3}}", r"<think>hm</think> \boxed{1/3}", r"<think>a</think> \boxed{2}", "no " * 20, ""]
    rows = [row_of("toy", columns={"solution": solution}) for solution in (r"\frac{1}{3}", "2", "no answer")]
    with scorers(checked_config(trl_rewards.components(names) | {"reward.num_workers": 1}), rows=rows) as running:
        scores = running.score_groups([(each, texts) for each in rows])
    expected = trl_rewards.trls_own(
        [trl_rewards.function(name) for name in names],
        [{"prompt": each.messages, **each.columns} for each in rows for _ in texts],
        [session(text).messages for text in texts * 3],
        [session(text).final.response_ids for text in texts * 3],
    )
    assert {each[0] for each in expected} == {each[1] for each in expected} == {0, 1, None}
    for score, own in zip(scores, expected, strict=True):
        assert [score.extras[name] for name in names] == pytest.approx(own)
        assert score.value == pytest.approx(trl_rewards.weighted(names, own), abs=1e-6)

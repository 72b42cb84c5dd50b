"""`trainer.evaluate` on real runs. What training validated, with the weights in memory, is the reference."""

import re
import shutil
import signal
from unittest import mock

import pytest

from tests.command.test_agents import agent_settings
from tests.support import format_1
from tests.support.command import read_lines, read_metrics, run_warm, start_command, toy_settings, write_rows
from tests.support.evaluating import evaluate, figures, outputs
from tests.support.manual import COMMANDS
from trainer.tracking.evaluations import Evaluation
from workers.roles.roster import Roles

OTHER_REWARDS = """
def by_length(completions, completion_ids, ground_truth, **columns):
    return [float(len(ids)) for ids in completion_ids]

def by_text(solution_str):
    return len(solution_str)

def nothing(solution_str):
    return 0

def by_state(solution_str, environment):
    return environment.total
"""
ENVIRONMENT = '''
from rollout.tools import ParsedReply, ToolCall, register_format

@register_format("length")
def length(text, tools):
    return ParsedReply("", [ToolCall("add", {"number": sum(map(ord, text)) % 7})])

class Counter:
    def reset(self, **columns):
        self.total = 0

    def add(self, number: int):
        """Adds.

        Args:
            number: What to add.
        """
        self.total += number
        return "ok"

    def get_reward(self):
        return self.total
'''


def train(folder, model, settings=None, task=None):
    own = {
        "algorithm.adv_estimator": "grpo",
        "actor.optim.lr": 0.03,
        "data.val_files": folder / "train.jsonl",
        "rollout.val_kwargs.n": 2,
        "rollout.val_kwargs.temperature": 1.0,
        "trainer.validation_data_dir": folder / "validation",
        "trainer.total_training_steps": 2,
        "trainer.test_freq": 1,
        "trainer.save_freq": 1,
    }
    run_warm(folder, (task or toy_settings(folder, model)) | own | (settings or {}))
    return folder


def assert_as_validated(folder, evaluation, steps=(0, 1, 2)):
    validated = [outputs(folder / f"validation/{step}.jsonl") for step in steps]
    assert [outputs(evaluation / f"dumps/{step}.jsonl") for step in steps] == validated
    assert len(set(map(str, validated))) == len(steps), "the steps must differ, or any weights would do"


def scores(dump):
    return [line["score"] for line in read_lines(dump)]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tiny_model, warm):
    return train(tmp_path_factory.mktemp("trained"), tiny_model())


def test_every_step_on_one_start_gives_what_training_validated(trained, tmp_path):
    before = format_1.contents(trained / "run")
    with mock.patch.object(Roles, "start", wraps=Roles.start) as start:
        output = evaluate(trained, "run", "--steps", "all").output
    assert start.call_count == 1
    assert "run had trained on " in output  # It validates on its training file.
    folder = trained / "run/evaluations/1"
    assert_as_validated(trained, folder)
    for step, found in figures(folder).items():
        logged = read_metrics(trained / "run")[step]
        assert found["toy/acc/majority@2"].value == logged["val-core/toy/acc/majority@2"]
        assert found["toy/reward/mean@2"].low == logged["val-interval/toy/reward/mean@2/low"]
    after = format_1.contents(trained / "run")
    assert [name for name in before if before[name] != after[name]] == ["report.html"]
    assert b"run step 2" in after["report.html"]


@pytest.mark.slow
def test_two_steps_of_a_run_share_an_engine_and_are_compared_in_the_order_given(trained, tmp_path):
    with mock.patch.object(Roles, "start", wraps=Roles.start) as start:
        evaluate(trained, "run/global_step_2", "run/global_step_1", "--output", tmp_path)
    assert start.call_count == 1
    assert_as_validated(trained, tmp_path / "1", (1, 2))
    [comparison] = Evaluation.read(tmp_path / "1").comparisons
    assert (comparison.before, comparison.after) == ("run step 2", "run step 1")


@pytest.mark.slow
def test_a_model_beside_a_run_plays_that_runs_task_and_alone_takes_keys(trained, tmp_path):
    export = "run/global_step_2/actor/huggingface"
    evaluate(trained, export, "run", "--output", tmp_path)
    assert outputs(tmp_path / "1/dumps/0.jsonl") == outputs(tmp_path / "2/dumps/2.jsonl")
    [comparison] = Evaluation.read(tmp_path / "2").comparisons
    assert (comparison.before, comparison.notes, comparison.better, comparison.worse) == (export, [], [], [])

    keys = {"reward.custom_reward_function.path": trained / "my_reward.py", "data.max_response_length": 14}
    keys |= {"trainer.device": "cpu", "trainer.precision": "fp32"}
    evaluate(tmp_path, trained / export, "--data", trained / "train.jsonl", "--samples", "2", settings=keys)
    assert outputs(tmp_path / "evaluations/1/dumps/0.jsonl") == outputs(trained / "validation/2.jsonl")
    assert (tmp_path / "evaluations/1/report.html").exists()


def test_targets_that_cannot_be_compared_are_refused_before_the_first_is_evaluated(trained, tmp_path):
    other = shutil.copytree(
        trained / "run", tmp_path / "other", ignore=shutil.ignore_patterns("global_*", "evaluations")
    )
    description = (other / "run.json").read_text()
    (other / "run.json").write_text(description.replace(str(trained / "train.jsonl"), str(tmp_path / "own.jsonl")))
    words = ["run", other, "--steps", "0", "--output", tmp_path / "out"]
    evaluate(trained, *words, check=False).assert_refused("own.jsonl")
    write_rows(tmp_path / "own.jsonl", 5, source="another")
    evaluate(trained, *words, check=False).assert_refused("no scored prompt in common", "toy and another")
    assert not (tmp_path / "out").exists()


def rescore(folder, dumps, name, **options):
    (folder / "other.py").write_text(OTHER_REWARDS)
    keys = {"reward.custom_reward_function.path": "other.py", "reward.custom_reward_function.name": name}
    return evaluate(folder, dumps, "--rescore", "--output", "out", settings=keys, **options)


def test_dumps_are_scored_again_without_an_engine(trained, tmp_path):
    dumps = trained / "validation"
    with mock.patch.object(Roles, "start", side_effect=AssertionError):
        assert "scored again by other.py:by_length" in rescore(tmp_path, dumps, "by_length").output
    old = read_lines(dumps / "2.jsonl")
    new = read_lines(tmp_path / "out/1/dumps/2.jsonl")
    expected = [(line["output"], len(line["response_ids"])) for line in old]
    assert [(line["output"], line["score"]) for line in new] == expected
    assert "acc" in old[-1] and "acc" not in new[-1] and set(figures(tmp_path / "out/1")) == {0, 2}


@pytest.mark.slow
def test_a_dump_without_token_ids_is_scored_by_its_text_and_by_a_reward_model(trained, tmp_path, reward_model):
    dumps = trained / "validation"
    evaluate(trained, "run/global_step_2", "--output", tmp_path / "out", "trainer.dump_token_ids=false")
    rescore(tmp_path, "out/1", "by_length", check=False).assert_refused("the dump has none", "trainer.dump_token_ids")
    rescore(tmp_path, "out/1", "by_text")
    assert scores(tmp_path / "out/2/dumps/2.jsonl") == [len(line["output"]) for line in read_lines(dumps / "2.jsonl")]

    # A reward model gives a dump the scores that it gives the same sessions as they are generated.
    model = {"reward.reward_model.enable": True, "reward.reward_model.model_path": reward_model("encoder")}
    model |= {"reward.reward_model.label": "good", "reward.reward_model.truncation": "left"}
    evaluate(trained, "run", "--output", tmp_path / "live", "reward=null", settings=model)
    evaluate(tmp_path, dumps, "--rescore", "--output", "again", settings=model)
    live, again = (scores(tmp_path / name / "1/dumps/2.jsonl") for name in ("live", "again"))
    assert again == pytest.approx(live, abs=1e-5) and len(set(live)) > 1


@pytest.mark.slow
def test_a_lora_run_and_the_refusal_of_another_base_or_scale(tmp_path, tiny_model):
    shutil.copytree(tiny_model(), tmp_path / "base")
    train(tmp_path, "base", {"model.lora_rank": 4})
    evaluate(tmp_path, "run", "--steps", "all")
    assert_as_validated(tmp_path, tmp_path / "run/evaluations/1")
    evaluate(tmp_path, "run", settings={"model.lora_alpha": 3}, check=False).assert_refused("lora_alpha")
    (tmp_path / "base").rename(tmp_path / "moved")
    evaluate(tmp_path, "run/global_step_1", settings={"model.path": "moved"})
    assert_as_validated(tmp_path, tmp_path / "run/evaluations/2", [1])
    format_1.write_other_model(tmp_path / "moved", tmp_path / "base")
    evaluate(tmp_path, "run", check=False).assert_refused("was trained from another model")

    train(tmp_path, "moved", {"trainer.resume_mode": "disable", "trainer.total_training_steps": 1})
    assert not list(tmp_path.glob("run/evaluations/*")) and len(list(tmp_path.glob("run/earlier/1/evaluations/*"))) == 2


@pytest.mark.slow
def test_a_sharded_run_on_its_own_layout_and_on_one_device(tmp_path, tiny_model):
    train(tmp_path, tiny_model(), {"trainer.n_gpus_per_node": 2})
    evaluate(tmp_path, "run", "--steps", "all")
    assert_as_validated(tmp_path, tmp_path / "run/evaluations/1")
    evaluate(tmp_path, "run", "--steps", "all", "trainer.n_gpus_per_node=1")
    assert_as_validated(tmp_path, tmp_path / "run/evaluations/2")


@pytest.mark.slow
def test_agents_and_tools_play_as_in_the_run_and_their_dumps_are_scored_again(tmp_path, tiny_model):
    rows = [{"agent_name": name} for name in ("summariser", "tool_agent", "chatter")]
    task = agent_settings(tmp_path, tiny_model(), rows)
    own = {"rollout.multi_turn": "{function_tool_path:agents.py,format:anything,max_assistant_turns:2}"}
    own |= {"rollout.agent.turn_rewards": "score", "trainer.deterministic": True}
    train(tmp_path, tiny_model(), own, task)
    evaluate(tmp_path, "run", "--steps", "all")
    assert_as_validated(tmp_path, tmp_path / "run/evaluations/1")

    evaluate(tmp_path, "run/evaluations/1", "--rescore", "reward.custom_reward_function.path=my_reward.py")
    old, new = (read_lines(tmp_path / f"run/evaluations/{number}/dumps/2.jsonl") for number in (1, 2))
    assert any(line["turn_rewards"] for line in old)
    for before, after in zip(old, new, strict=True):
        if before["uid"].startswith("val-0000002"):  # The agent's own score gives way.
            assert before["acc"] is None and "acc" in after
        else:
            assert (after["uid"], after["score"], after["acc"]) == (before["uid"], before["score"], before["acc"])


@pytest.mark.slow
def test_a_run_of_the_first_release(tmp_path):
    format_1.copy_run(tmp_path)
    evaluate(tmp_path, "run")
    for name in ("0.jsonl", "2.jsonl"):
        assert outputs(tmp_path / "run/evaluations/1/dumps" / name) == outputs(tmp_path / "validation" / name)


@pytest.mark.slow
def test_an_environment_grades_as_in_the_run_and_its_grade_survives_in_the_dump(tmp_path, tiny_model):
    (tmp_path / "counter.py").write_text(ENVIRONMENT)
    own = {"rollout.environment.factory": "counter.py:Counter", "reward.custom_reward_function.path": None}
    own |= {"rollout.multi_turn": "{function_tool_path:counter.py,format:length,max_assistant_turns:2}"}
    train(tmp_path, tiny_model(), own | {"data.max_response_length": 80, "data.max_prompt_length": 900})
    evaluate(tmp_path, "run", "--steps", "all")
    assert_as_validated(tmp_path, tmp_path / "run/evaluations/1")

    grades = scores(tmp_path / "validation/2.jsonl")
    rescore(tmp_path, "run/evaluations/1", "nothing")
    assert scores(tmp_path / "out/1/dumps/2.jsonl") == grades and len(set(grades)) > 1
    rescore(tmp_path, "run/evaluations/1", "by_state", check=False).assert_refused("A dump holds no environment")


@pytest.mark.slow
def test_the_commands_of_the_manual(tmp_path, tiny_model):
    settings = toy_settings(tmp_path, tiny_model(), rows=2)
    del settings["trainer.default_local_dir"]
    run_warm(
        tmp_path, settings | {"algorithm.adv_estimator": "grpo", "trainer.total_epochs": 20, "trainer.save_freq": 10}
    )
    for name in ("other.jsonl", "test.jsonl"):
        write_rows(tmp_path / name, 3)
    commands = [words for page, words in COMMANDS if page == "how-to/evaluate.md" and "trainer.evaluate" in words]
    every_step, model, compare, again = (words[3:] for words in commands)
    evaluate(tmp_path, *every_step)
    evaluate(tmp_path, tiny_model(), *model[1:], "trainer.precision=fp32")
    evaluate(tmp_path, *compare, check=False).assert_refused("had no validation rows")
    evaluate(tmp_path, *compare, "--data", "other.jsonl")
    evaluate(tmp_path, *again)
    folders = [tmp_path / "evaluations/1", *sorted(tmp_path.glob("checkpoints/lockstep/run/evaluations/*"))]
    assert [list(figures(folder)) for folder in folders] == [[0], [0, 10, 20], [10, 20], [0, 10, 20]]
    assert figures(folders[3]) == figures(folders[1])


@pytest.mark.slow
def test_a_lost_worker_costs_one_step_and_a_signal_keeps_those_that_are_done(trained, tmp_path):
    """The reward holds up steps 1 and 2 until the test has acted."""
    waits = "import pathlib, time\nfrom my_reward import compute_score as score\n"
    waits += "def compute_score(step, split, **sample):\n"
    waits += f"    while split == 'val' and step and not pathlib.Path(f'{tmp_path}/go-{{step}}').exists():\n"
    waits += "        time.sleep(0.05)\n    return score(**sample)\n"
    (trained / "waits.py").write_text(waits)
    settings = {"reward.custom_reward_function.path": "waits.py"}
    words = ["run", "--steps", "all", "--output", str(tmp_path)]
    with start_command(trained, settings, *words, launcher=("-m", "trainer.evaluate")) as running:
        running.wait_for("Evaluating step 1")
        [device] = running.processes("ray::DeviceHost")
        device.kill()
        (tmp_path / "go-1").touch()
        running.wait_for(r"(?s)restart 1 of 3.*Evaluating step 2")
        running.process.send_signal(signal.SIGTERM)
        finished = running.finish(check=False)
    assert finished.code == 128 + signal.SIGTERM and len(re.findall("Evaluating step 0", finished.output)) == 1
    assert list(figures(tmp_path / "1")) == [0, 1]
    assert_as_validated(trained, tmp_path / "1", (0, 1))


@pytest.mark.slow
@pytest.mark.engine
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_one_server_gets_each_steps_weights(tmp_path, tiny_model, server_python, engine):
    train(tmp_path, tiny_model("served"), {"rollout.val_kwargs.n": 1, "rollout.val_kwargs.temperature": 0})
    server = {"rollout.name": engine, "rollout.server_python": server_python(engine)}
    output = evaluate(tmp_path, "run", "--steps", "all", settings=server).output
    assert output.count(f"Starting 1 {engine} server") == 1
    assert_as_validated(tmp_path, tmp_path / "run/evaluations/1")

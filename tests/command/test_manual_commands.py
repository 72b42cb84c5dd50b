"""Runs the manual's commands as they are written. Tiny models and smaller sizes are added as further overrides."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from tests.support.command import read_lines, read_metrics, run_command, run_warm, toy_settings
from tests.support.manual import BLOCKS, COMMANDS, ROOT, block
from trainer.prepare import prepare

pytestmark = pytest.mark.extended

# By a pattern that finds each among the manual's commands.
RUN_HERE = {
    "quickstart": r"^scripts/quickstart$",
    "quickstart on vllm": r"^scripts/quickstart trainer.experiment_name=vllm",
    "quickstart with drafts": r"^scripts/quickstart trainer.experiment_name=drafts",
    "own task": r"data.train_files=train.jsonl",
    "evaluate": r"trainer.val_only=true",
    "export": r"-m trainer.export",
    "report": r"-m trainer.report \S+$",
    "compare": r"-m trainer.report \S+ \S+$",
    "arithmetic_grpo": r"_sync --config-name.recipes/arithmetic_grpo",
    "sweep": r"--multirun",
    "sentiment_ppo": r"recipes/sentiment_ppo",
    "calculator_grpo": r"recipes/calculator_grpo",
    "arithmetic_distill": r"recipes/arithmetic_distill",
    "sft": r"main_sft .*dialogues.jsonl",
    "rl after sft": r"path=checkpoints/lockstep/sft",
    "sft on a dump": r"main_sft .*data.min_score",
    "prepare": r"^scripts/prepare_data math",
    "check verifiers": r"check_verifiers.py",
    "benchmark": r"^scripts/benchmark short",
    "dry run": r"experiment_name=second",
    "quiz": r"data.train_files=quiz.jsonl",
    "tool": r"experiment_name=tool ",
    "agent": r"experiment_name=agent ",
    "lora": r"experiment_name=lora ",
    "mine": r"experiment_name=mine ",
    "curriculum": r"experiment_name=curriculum ",
    "stragglers": r"experiment_name=stragglers ",
    "resume": r"arithmetic_grpo trainer.total_training_steps=24",
    "edit verl's script": r"^sed .* run_verl.sh",
    "verl's script": r"^bash run_lockstep.sh trainer.dry_run",
    "verl's script on a CPU": r"^bash run_lockstep.sh trainer.device=cpu",
    "serve": r"/vllm serve my_model",
    "ask": r"^curl .*my_model",
}
NOT_RUN_HERE = {
    r"^scripts/(test|gpu_smoke|rehearse_gpu)\b|scripts/install_engine vllm": "`.ci/run` runs them, for a CPU",
    r"^scripts/setup$|^source .venv/bin/activate$": "`.ci/run` makes that environment",
    r"-cn sums_gpu": "it needs a GPU",
    r"-cn recipes/math_dapo_32b": "it needs the Hub. `test_dry_run.py` plans that recipe",
    r"experiment_name=framework ": "`test_frameworks.py` trains its programs",
    r"-m trainer.doctor": "`test_doctor.py` runs it, and `test_manual.py` parses these",
    r"^scripts/test_oldest|^ray job submit": "too slow for CI",
    r"environment.factory=house.py": "`test_environments.py` runs it",
    r"-m trainer.evaluate|-cn sums ": "`test_evaluate.py` and `test_experiment_page.py` run them",
    r"^scripts/benchmark (curriculum|ledger)": "`test_ledger.py` runs them",
    r"recipes/shapes_grpo": "`test_real_model.py` runs it",
    r"recipes/calculator_sft": "`calculator_grpo` runs it in `test_real_model.py`",
    r"^scripts/benchmark tail$": "`test_long_tail.py` runs it",
    r"^scripts/benchmark (vision|tail_accuracy|drafts)": "they take long, and download a model",
    r"^scripts/benchmark curves": "`test_benchmark_curves.py` runs it",
    r"^git worktree add|^scripts/benchmark (long|hybrid|--)": "they take half an hour, and need the history",
    r"^(docker|sbatch|kubectl) |^scripts/prepare_data gsm8k": "they need Docker, Slurm, Kubernetes or the Hub",
    r"^\w+\.[\w.]+=": "keys alone, which `test_manual.py` composes",
}
NO_USER_CODE = ("how-to/python.md", "reference/python-api.md")
BRIEF = {"trainer.total_training_steps": 1, "data.train_batch_size": 2, "data.val_max_samples": 2}
BRIEF |= {"data.truncation": "left", "trainer.precision": "fp32"}


def command(name):
    """Several pages may give the same one."""
    found = [words for _, words in COMMANDS if re.search(RUN_HERE[name], " ".join(words))]
    [words] = {tuple(word.removeprefix(".venv/bin/") for word in words) for words in found}
    return words


@pytest.fixture
def run(tmp_path):
    def run(name, settings=None, *flags):
        program, *words = (ROOT / word if word.startswith("scripts/") else word for word in command(name))
        program = sys.executable if str(program).endswith("python") else program
        options = {"python": program, "launcher": words, "PYTHON": sys.executable}
        return run_command(tmp_path, settings or {}, *flags, **options).output

    return run


def test_no_command_is_left_out():
    patterns = [*RUN_HERE.values(), *NOT_RUN_HERE]
    assert not [words for _, words in COMMANDS if not any(re.search(each, " ".join(words)) for each in patterns)]


def test_the_quickstart_ends_with_its_accuracy_and_its_files(run, tiny_model, tmp_path):
    output = run("quickstart", BRIEF | {"model.path": tiny_model()})
    assert re.search(r"Validation accuracy: .* before \(step 0\), .* after \(step 1\)", output), output
    assert f"Report:  {tmp_path}/checkpoints/lockstep/sentences_ppo/report.html" in output


@pytest.mark.engine
@pytest.mark.parametrize("name", ["quickstart on vllm", pytest.param("quickstart with drafts", marks=pytest.mark.slow)])
def test_the_quickstart_on_a_server(name, run, tiny_model, server_python):
    settings = {"model.path": tiny_model("served"), "rollout.server_python": server_python("vllm")}
    assert "Starting 1 vllm server" in run(name, BRIEF | settings)


def test_the_cpu_recipes(run, tiny_model, reward_model, tmp_path):
    classifier = {"reward.reward_model.model_path": reward_model("encoder"), "reward.reward_model.label": "good"}
    classifier["reward.reward_model.truncation"] = "left"  # The tiny one has 32 positions.
    for name, own, metric in [
        ("arithmetic_grpo", {}, "reward_extra/right_number/mean"),
        ("sentiment_ppo", classifier, "actor/reward_kl_penalty"),
        ("calculator_grpo", {}, "reward_extra/used_tools/mean"),
        (
            "arithmetic_distill",
            {"distillation.teacher_models.teacher_model.model_path": tiny_model()},
            "distillation/loss",
        ),
    ]:
        run(name, BRIEF | own | {"model.path": tiny_model()})
        assert metric in read_metrics(tmp_path / "checkpoints/lockstep" / name)[1]


@pytest.mark.slow
def test_supervised_training_then_rl_and_then_supervised_training_on_its_dump(run, tiny_model, tmp_path):
    rows = [block('{"messages"').replace("2", str(number)) for number in range(10)]
    (tmp_path / "dialogues.jsonl").write_text("".join(rows))
    run("sft", {"model.path": tiny_model()})
    dumps = {"trainer.rollout_data_dir": "rollouts", "rollout.n": 16}
    assert "is a run, so the model is its export" in run("rl after sft", BRIEF | dumps)
    again = {"data.min_score": 0, "data.train_batch_size": 2, "trainer.experiment_name": "again"}
    run("sft on a dump", again | {"model.path": tiny_model()})
    assert read_metrics(tmp_path / "checkpoints/lockstep/again")[1]["train/loss"] > 0


@pytest.mark.parametrize(
    ("name", "metric"),
    [
        ("quiz", "val-core/openai/gsm8k/acc/mean@1"),
        ("tool", "reward_extra/used_tools/mean"),
        ("agent", "rollout/stop_reason/env_done/count"),
        ("lora", "actor/grad_norm"),
        ("mine", "actor/drift"),
        ("curriculum", "curriculum/replaced_ratio"),
        ("stragglers", "rollout/long_tail/deferred_groups"),
    ],
)
def test_a_guides_command_trains_with_its_files(name, metric, tiny_model, tmp_path):
    for file in ("adder.py", "my_agents.py", "agents.yaml", "mine.py"):
        (tmp_path / file).write_text(block(f"# {file}"))
    (tmp_path / "quiz.jsonl").write_text("".join(block('{"problem"').replace("How", f"{n}: How") for n in range(4)))
    run_warm(tmp_path, BRIEF | {"model.path": tiny_model(), "rollout.n": 2}, *command(name)[3:])
    metrics = read_metrics(tmp_path / "checkpoints/lockstep" / name)[1]
    assert metric in metrics and metrics["rollout/failed/count"] == 0


@pytest.mark.slow
def test_a_system_prompt_tells_the_model_of_a_tool_that_its_template_leaves_out(tmp_path):
    for file in ("adder.py", "adding.yaml"):
        (tmp_path / file).write_text(block(f"# {file}"))
    prepare("arithmetic", tmp_path / "data/arithmetic")
    words = [word for word in command("tool")[5:] if "model.path" not in word]
    for config, warns in [(["-cn", "recipes/arithmetic_grpo"], True), (["-cp", ".", "-cn", "adding"], False)]:
        output = run_command(tmp_path, {"trainer.dry_run": True}, *config, *words).output
        assert ("tells the model of add" in output) == warns, output


@pytest.mark.slow
@pytest.mark.engine
def test_an_export_is_served_and_answers_past_the_runs_limit(tiny_model, server_python, tmp_path):
    run_command(tmp_path, toy_settings(tmp_path, tiny_model("served")) | BRIEF | {"trainer.save_freq": 1})
    shutil.copytree(tmp_path / "run/global_step_1/actor/huggingface", tmp_path / "my_model")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    program, *words = (word.replace("8000", port) for word in command("serve"))
    program = program.replace("${python%/*}", str(Path(server_python("vllm")).parent))
    ask = [word.replace("8000", port) for word in command("ask")]
    ask[-1] = json.dumps(json.loads(ask[-1]) | {"ignore_eos": True})
    on_loopback = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}
    options = {"cwd": tmp_path, "env": os.environ | on_loopback, "start_new_session": True}
    small = ["--gpu-memory-utilization", "0.2", "--max-model-len", "128", "--enforce-eager"]
    with subprocess.Popen([program, *words, *small], **options) as server:
        try:
            waiting = ["--retry-connrefused", "--retry", "100", "--retry-delay", "3", "--noproxy", "*"]
            reply = json.loads(subprocess.check_output([*ask, *waiting]))
        finally:
            os.killpg(server.pid, signal.SIGKILL)
    limit = json.loads((tmp_path / "my_model/generation_config.json").read_text())["max_new_tokens"]
    assert reply["usage"]["completion_tokens"] == 16 > limit


def test_a_recipe_is_planned_with_changes_and_resumes_in_another_layout(tiny_model, tmp_path):
    settings = BRIEF | {"model.path": tiny_model()}
    run_warm(tmp_path, settings, *command("arithmetic_grpo")[3:])
    prepare("sentences", tmp_path / "data/sentences")  # As the quickstart has, by then.
    assert "found no problem" in run_warm(tmp_path, settings, *command("dry run")[3:]).output
    output = run_warm(tmp_path, settings | {"trainer.total_training_steps": 2}, *command("resume")[3:]).output
    assert re.search(r"Resum.*global_step_1", output), output
    assert list(read_metrics(tmp_path / "checkpoints/lockstep/arithmetic_grpo")) == [0, 1, 2]


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("verl's script", ["rows.jsonl", "The dry run found no problem"]),
        pytest.param("verl's script on a CPU", ["step:1 - "], marks=pytest.mark.slow),
    ],
)
def test_a_verl_script_is_edited_and_run(name, printed, tiny_model, tmp_path):
    row = json.loads(block('{"prompt": [{"role": "user", "content": "What is')) | {"data_source": "openai/gsm8k"}
    (tmp_path / "rows.jsonl").write_text((json.dumps(row) + "\n") * 2)
    keys = f"actor_rollout_ref.model.path={tiny_model()} data.train_files=rows.jsonl data.train_batch_size=2"
    (tmp_path / "run_verl.sh").write_text(f'python3 -m verl.trainer.main_ppo {keys} "$@"\n')
    lines = "\n".join(" ".join(command(each)) for each in ("edit verl's script", name))
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    output = run_command(tmp_path, {}, python="bash", launcher=["-ec", lines], PATH=path).output
    assert all(text in output for text in printed), output


def test_the_tutorials_program_writes_its_rows(tmp_path):
    subprocess.run([sys.executable, "-c", block("# make_sums.py")], cwd=tmp_path, check=True)
    header, *rows = (tmp_path / "sums.csv").read_text().splitlines()
    assert header == block("question,answer").splitlines()[0] and len(set(rows)) == 200


@pytest.mark.slow
def test_the_sweep(run, tiny_model, tmp_path):
    assert "arithmetic_grpo/comparison.html" in run("sweep", BRIEF | {"model.path": tiny_model()})
    for seed in (1, 2):
        assert (tmp_path / f"checkpoints/lockstep/arithmetic_grpo/seed={seed}/validation/1.jsonl").exists()


def test_training_with_the_manuals_files_and_then_evaluating_exporting_and_comparing(run, tiny_model, tmp_path):
    """The manual's agents, tools, estimator and loss are added to the README's command."""
    code = [text for page, language, text in BLOCKS if language == "python" and page not in NO_USER_CODE]
    unnamed = {"from openai": "my_agents.py", "from rollout.tools": "my_tools.py"}
    for text in code:
        named = re.match(r"# (\w+\.py)", text)
        name = named[1] if named else next(name for start, name in unnamed.items() if text.startswith(start))
        with (tmp_path / name).open("a") as file:
            file.write(text)
    (tmp_path / "agents.yaml").write_text(block("# agents.yaml") + "- {name: my_agent, _target_: my_agents.my_agent}")
    (tmp_path / "tools.yaml").write_text(block("tools:"))
    agents = ["second_chance", "my_agent", "tool_agent", "single_turn_agent"]
    row = json.loads(block('{"prompt": [{"role": "user", "content": "What is'))
    rows = [json.dumps(row | {"agent_name": name}) + "\n" for name in agents * 2]
    for name in ("train.jsonl", "test.jsonl", "other.jsonl"):
        (tmp_path / name).write_text("".join(rows))
    changes = {
        "model.path": tiny_model(),
        "data.max_response_length": 6,
        "reward.custom_reward_function.path": "my_reward.py",
        "rollout.agent.agent_loop_config_path": "agents.yaml",
        "rollout.multi_turn": "{tool_config_path:tools.yaml,function_tool_path:my_tools.py,format:bang}",
    }
    own = {"algorithm.adv_estimator": "mine.py:median_baseline", "actor.policy_loss.loss_mode": "mine.py:squared_trust"}
    run("own task", changes | own | {"trainer.total_training_steps": 10, "rollout.n": 2})
    folder = tmp_path / "checkpoints/lockstep/run"
    metrics = read_metrics(folder)[10]
    assert metrics["rollout/failed/count"] == 0 and {"actor/drift", "reward_extra/characters/mean"} <= set(metrics)

    run("evaluate", changes)
    [evaluation] = tmp_path.glob("checkpoints/lockstep/run-eval/*")
    core = {name: value for name, value in metrics.items() if name.startswith("val-core/")}
    assert core and core.items() <= read_metrics(evaluation)[10].items()
    run("export")
    assert list(tmp_path.glob("my_model/*.safetensors"))
    run_command(tmp_path, {}, launcher=["ask.py"])
    (folder / "report.html").unlink()
    run("report")
    shutil.copytree(folder, folder.with_name("other"))
    run("compare")
    assert (folder / "report.html").exists() and '"name":"other"' in (tmp_path / "comparison.html").read_text()


def test_preparing_data_and_checking_the_verifiers_on_it(run, tmp_path):
    for split in ("train", "test"):
        rows = [json.dumps({"problem": "?", "solution": f"$\\boxed{{{number}}}$"}) + "\n" for number in range(3)]
        (tmp_path / f"{split}.jsonl").write_text("".join(rows))
    run("prepare")
    table = pyarrow.Table.from_pylist(read_lines(tmp_path / "data/math/test.jsonl"))
    for name in ("gsm8k", "math"):
        (tmp_path / name).mkdir()
        pyarrow.parquet.write_table(table, tmp_path / name / "test.parquet")
    output = run("check verifiers")
    assert "self: 3 of 3 score 1" in output and "another row's answer: 0 of 3" in output


def test_the_benchmark_reports_every_part_with_its_share_of_the_limit(run, tiny_model, tmp_path):
    (tmp_path / "test.jsonl").write_text(json.dumps({"question": "1 + 1?", "answer": "#### 2"}) + "\n")
    output = run("benchmark", {}, "--no-trl", "--rounds=1", "--steps=1", f"--model={tiny_model()}", "--folder=runs")
    assert re.findall(r"(?m)^\| (\w+) \| Seconds per step", output) == ["short", "long", "ppo", "agent"]
    [ppo] = tmp_path.glob("runs/ppo-*")
    assert all(read_metrics(ppo)[2][f"perf/mfu/{phase}"] > 0 for phase in ("gen", "values", "critic", "actor"))
    assert re.search(r"values [\d.]+ \(\d+%\), update_critic .*; limit", output), output

"""`trainer.train`, and the command's `--multirun` on top of it."""

import json
import os
import re
import signal
import sys

import nbformat
import pytest

import trainer
from tests.support.command import (
    as_mapping,
    assert_same_bits,
    read_lines,
    read_metrics,
    run_command,
    run_warm,
    toy_settings,
)
from tests.support.manual import ROOT, block

GRPO = {"algorithm.adv_estimator": "grpo", "actor.optim.lr": 1e-2, "trainer.total_training_steps": 2}
GRPO["trainer.save_freq"] = None

# It prints what a call has left changed, of all that belongs to the caller's process.
CALLER = """
import asyncio, contextlib, logging, os, signal, sys
import hydra, psutil, ray
import trainer

def state():
    loggers = [logging.getLogger(name) for name in ("", "lockstep", "ray")]
    return {
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "caught": int(open("/proc/self/status").read().split("SigCgt:")[1].split()[0], 16) & 1 << signal.SIGTERM - 1,
        "logging": [(each.level, each.propagate, each.handlers[:], each.filters[:]) for each in loggers],
        "environment": dict(os.environ),
        "folder": os.getcwd(),
        "streams": (sys.stdout, sys.stderr),
        "path": sys.path[:],
        "ray": ray.is_initialized(),
    }

def busy():
    lines = []
    for each in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):  # It may end at any moment.
            if each.status() != psutil.STATUS_ZOMBIE:
                lines.append(" ".join(each.cmdline())[:200])
    return sorted(lines)

def call(*more, **code):
    before = state()
    try:
        result = trainer.train([*sys.argv[1:], *more], **code)
        print("scores:", [metrics["critic/score/mean"] for metrics in result.metrics])
    finally:
        print("changed:", [name for name, value in state().items() if value != before[name]])

def constant(value):
    return lambda **sample: value
"""

IN_A_LOOP_UNDER_HYDRA = (
    CALLER
    + """
async def main():
    with hydra.initialize_config_dir(os.getcwd(), version_base="1.3"):
        call("trainer.default_local_dir=first", "trainer.logger=[console,wandb]", reward=constant(0.25))
        print("left:", busy())
        before = state()
        with trainer.warm_workers():
            print("scores:", [trainer.train(sys.argv[1:], reward=constant(0.5)).metrics[0]["critic/score/mean"]])
        print("changed:", [name for name, value in state().items() if value != before[name]])
        print("left:", busy())
        call("trainer.dry_run=true", "trainer.resume_mode=disable", reward=constant(1.0))
        print("left:", busy())

signal.signal(signal.SIGTERM, print)
asyncio.run(main())
"""
)

ON_THE_CALLERS_RAY = (
    CALLER
    + """
import re, time
from workers.cluster import runtime

def hook():
    os.environ["FROM_THE_HOOK"] = "0.75"

def reward(**sample):
    return float(os.environ["FROM_THE_HOOK"]) + float(os.environ["FROM_THE_KEY"])

with runtime.ray_runtime({"runtime_env": {"worker_process_setup_hook": hook}}):
    runtime._started_with = None  # As if `ray.init` had been called here, but still kept on loopback.
    call("+ray_kwargs.ray_init.runtime_env.env_vars.FROM_THE_KEY=1", "ray_kwargs.ray_init.num_cpus=3", reward=reward)
    deadline = time.monotonic() + 30
    is_an_actor = re.compile("ray::(?!IDLE|.*Agent *$)").match
    while True:  # Ray ends actors and frees their cores a moment after it is asked to.
        actors = list(filter(is_an_actor, busy()))
        is_free = ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"]
        if (is_free and not actors) or time.monotonic() > deadline:
            break
        time.sleep(0.2)
    print("actors:", actors, "free:", is_free)
    print("still works:", ray.get(ray.remote(lambda: 7).remote()))
"""
)

INTERRUPTED_EARLY = (
    CALLER
    + """
import threading, time

def interrupt_when(condition):
    while not condition():
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGINT)

for condition in (lambda: "torch._C" in sys.modules, lambda: any("gcs_server" in line for line in busy())):
    threading.Thread(target=interrupt_when, args=(condition,), daemon=True).start()
    try:
        call(reward=constant(0.5))
    except KeyboardInterrupt:
        print("left:", busy())
call(reward=constant(0.5))
"""
)


def settings_in(folder, model, **changes):
    settings = toy_settings(folder, model, rows=2) | GRPO | changes
    del settings["reward.custom_reward_function.path"]
    return settings


@pytest.mark.extended
def test_two_calls_in_an_event_loop_and_under_hydra_leave_the_process_as_it_was(tiny_model, tmp_path):
    settings = settings_in(tmp_path, tiny_model()) | {"trainer.total_training_steps": 1}
    output = run_command(tmp_path, settings, launcher=("-c", IN_A_LOOP_UNDER_HYDRA)).output
    assert re.findall(r"(?m)^scores: (.*)", output) == ["[0.25]", "[0.5]", "[]"], output
    assert re.findall(r"(?m)^(?:changed|left): (.*)", output) == ["[]"] * 6, output


@pytest.mark.extended
def test_the_callers_ray_is_used_and_left_up_without_the_runs_actors(tiny_model, tmp_path):
    settings = settings_in(tmp_path, tiny_model()) | {"trainer.total_training_steps": 1}
    output = run_command(tmp_path, settings, launcher=("-c", ON_THE_CALLERS_RAY)).output
    for expected in ("scores: [1.75]", "changed: []", "actors: [] free: True", "still works: 7"):
        assert expected in output, output
    assert "No effect, because this process has started Ray already: ray_kwargs.ray_init.num_cpus." in output


def test_an_interrupt_saves_and_the_same_call_goes_on_to_the_same_bits(tiny_model, tmp_path, caplog):
    """The estimator runs in this process, between a step's generation and its update."""
    calls = tmp_path / "calls"

    def interrupting(rewards, config):
        with calls.open("a") as file:
            file.write("x")
        if calls.read_text() == "xx":
            os.kill(os.getpid(), signal.SIGINT)
        return rewards.per_action(rewards.totals - rewards.group_mean(rewards.totals))

    def train(folder):
        folder.mkdir(exist_ok=True)
        settings = toy_settings(folder, tiny_model(), rows=2) | GRPO
        del settings["algorithm.adv_estimator"]
        return trainer.train(as_mapping(settings), estimator=interrupting)

    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "stopped")
    assert [path.name for path in tmp_path.glob("stopped/run/global_step_*")] == ["global_step_1"]
    result = train(tmp_path / "stopped")
    assert "The new config wins" not in caplog.text
    assert result.folder == tmp_path / "stopped/run"
    assert result.metrics == [{"step": step, **own} for step, own in read_metrics(result.folder).items()]
    train(tmp_path / "whole")
    assert_same_bits(tmp_path / "stopped", tmp_path / "whole")


def test_a_changed_function_is_a_changed_setting_and_an_edited_file_is_read_again(tiny_model, tmp_path, caplog):
    def constant(value):
        return lambda **sample: value

    settings = as_mapping(settings_in(tmp_path, tiny_model()))
    trainer.train(settings | {"trainer.total_training_steps": 1}, reward=constant(0.25))
    result = trainer.train(settings, reward=constant(0.5))
    assert [metrics["critic/score/mean"] for metrics in result.metrics] == [0.25, 0.5]
    assert "given://reward: its code has changed" in caplog.text

    loss = "def loss(actions, config):\n    return 0 * actions.log_probs + {}"
    for steps, value in [(3, 1), (4, 2)]:
        (tmp_path / "mine.py").write_text(loss.format(value))
        own = {"actor_rollout_ref.actor.policy_loss.loss_mode": f"{tmp_path}/mine.py:loss"}
        result = trainer.train(settings | own | {"trainer.total_training_steps": steps}, reward=constant(0.5))
        assert result.metrics[-1]["actor/loss"] == pytest.approx(value)


def test_a_mistake_raises_the_commands_message_without_credentials(tiny_model, tmp_path, caplog):
    with pytest.raises(trainer.LockstepError, match=r"unknown key trainer.sede. Did you mean trainer.seed\?"):
        trainer.train(["trainer.sede=1"])

    def quoting(api_key, **sample):
        raise ConnectionError(f"refused {api_key}")

    key = {"reward.custom_reward_function.reward_kwargs.api_key": "sk-0a1b2c3d4e5f6g7h"}
    with pytest.raises(trainer.LockstepError, match=r"ConnectionError: refused \*\*\*") as raised:
        trainer.train(as_mapping(settings_in(tmp_path, tiny_model()) | key), reward=quoting)
    assert "0a1b2c3d" not in str(raised.value) + caplog.text and raised.value.__context__ is None


def test_a_second_call_is_refused_while_one_runs(tiny_model, tmp_path):
    (tmp_path / "mine.py").write_text("import trainer\ntrainer.train()")
    settings = toy_settings(tmp_path, tiny_model()) | {"algorithm.adv_estimator": f"{tmp_path}/mine.py:estimator"}
    with pytest.raises(trainer.LockstepError, match="Another call of train is running"):
        trainer.train(as_mapping(settings))


@pytest.mark.slow
def test_an_interrupt_during_the_imports_or_rays_start_spoils_nothing(tiny_model, tmp_path):
    settings = settings_in(tmp_path, tiny_model()) | {"trainer.total_training_steps": 1}
    output = run_command(tmp_path, settings, launcher=("-c", INTERRUPTED_EARLY)).output
    assert re.findall(r"(?m)^(?:left|scores): (.*)", output) == ["[]", "[]", "[0.5]"], output


def test_a_sweep_gives_each_value_its_folders_and_compares_them(tiny_model, tmp_path):
    settings = toy_settings(tmp_path, tiny_model(), rows=2) | GRPO | {"trainer.total_training_steps": 1}
    finished = run_warm(tmp_path, settings | {"rollout.n": "2,3", "data.train_batch_size": "2,9"}, "-m", check=False)
    finished.assert_refused("2 of the 4 runs failed: train_batch_size=9,n=2; train_batch_size=9,n=3.")
    assert f"The report that compares the runs is {tmp_path}/run/comparison.html." in finished.output
    for samples in (2, 3):
        name = f"train_batch_size=2,n={samples}"
        assert len(read_lines(tmp_path / "rollouts" / name / "1.jsonl")) == 2 * samples
        config = json.loads((tmp_path / "run" / name / "run.json").read_text())["config"]
        assert config["trainer"]["experiment_name"] == f"run-{name}"
        assert f'"name":"{name}"' in (tmp_path / "run/comparison.html").read_text()


@pytest.mark.extended
def test_the_notebook_trains_plots_and_reads_samples(tiny_model, tmp_path):
    notebook = nbformat.read(ROOT / "docs/how-to/first_run.ipynb", as_version=4)
    [parameters] = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())]
    parameters.source = f"MODEL = {str(tiny_model())!r}\nSTEPS = 2"
    nbformat.write(notebook, tmp_path / "first_run.ipynb")
    execute = (
        "import nbclient, nbformat; notebook = nbformat.read('first_run.ipynb', 4); "
        "nbformat.write(nbclient.execute(notebook), 'executed.ipynb')"
    )
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])  # noqa: PTH120
    run_command(tmp_path, {}, launcher=("-c", execute), PATH=path, IPYTHONDIR=str(tmp_path / "ipython"))
    *_, curves, _, samples = nbformat.read(tmp_path / "executed.ipynb", as_version=4).cells
    [figure] = [each for output in curves.outputs for name, each in output.data.items() if "plotly" in name]
    metrics = read_metrics(tmp_path / "checkpoints/lockstep/first_run")
    assert figure["data"][0]["y"] == [metrics[step]["critic/score/mean"] for step in (1, 2)]
    printed = "".join(output.text for output in samples.outputs)
    assert all(repr(line["output"]) in printed for line in read_lines(tmp_path / "samples/2.jsonl")[:8])


@pytest.mark.slow
def test_the_manuals_programs(tiny_model, tmp_path, monkeypatch, capsys):
    """With a tiny model and one step in place of their own."""
    train = trainer.train
    brief = {"actor_rollout_ref.model.path": tiny_model(), "trainer.total_training_steps": 1}
    brief |= {"data.truncation": "left", "data.val_max_samples": 2, "trainer.precision": "fp32"}
    monkeypatch.setattr(trainer, "train", lambda settings, **others: train(settings | brief, **others))
    monkeypatch.chdir(tmp_path)
    toy_settings(tmp_path, tiny_model(), rows=8)
    for name in ("train_it", "sweep_it"):
        exec(block(f"# {name}.py"), {"__name__": "__main__"})
    printed = capsys.readouterr().out
    score = read_metrics(tmp_path / "checkpoints/lockstep/run")[1]["critic/score/mean"]
    assert f"{score} {tmp_path}/checkpoints/lockstep/run" in printed
    assert sorted(path.parent.name for path in tmp_path.glob("checkpoints/lockstep/seed_*/global_step_1")) == [
        "seed_1",
        "seed_2",
    ]

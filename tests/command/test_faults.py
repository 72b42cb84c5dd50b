"""Each fault is really caused, in a run of the real command. Finishing a run checks that no process of it is left."""

import json
import re
import shutil
import signal
import socket
import subprocess

import psutil
import pytest
import torch

from tests.support.command import (
    REWARD,
    assert_same_bits,
    read_lines,
    read_metrics,
    read_tensors,
    read_wandb,
    run_command,
    start_command,
    toy_settings,
    wandb_history,
)
from tests.support.faults import NEVER, hold_at, saved_step, signal_group, stateful_settings, wait_until_held

GREEDY_LOSS = """
import torch
from workers.training.policy_losses import vanilla

def loss(actions, config):
    if len(actions.lengths) > 2:
        torch.empty(2**58)
    return vanilla(actions, config)
"""

TALKS_AT_ITS_OWN_PACE = """
import asyncio, random

async def run(episode):
    chat = episode.conversation()
    for turn in range(3):
        await asyncio.sleep(random.random() / 10)
        await chat.reply(*[{"role": "user", "content": "more"}] * bool(turn), max_tokens=5)
"""

INDISCREET = """
import os, subprocess

def indiscreet(api_key, **arguments):
    subprocess.run(["cat"], input=f"\\x1b]0;title\\x07 {api_key} {os.environ['MY_TOKEN']}\\n", text=True)
    if os.path.exists("fail"):
        raise ValueError(f"\\x1b[2J {api_key}")
    return compute_score(**arguments)
"""


@pytest.fixture(scope="module")
def undisturbed(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    run_command(folder, stateful_settings(folder, tiny_model()))
    return folder


@pytest.mark.extended
def test_sigterm_sigkill_damage_and_a_dead_rank_change_no_bit(undisturbed, tiny_model, tmp_path):
    settings = stateful_settings(tmp_path, tiny_model()) | {"trainer.stall_seconds": 2, "reward.trial_rows": 0}
    hold_at(tmp_path, 2)
    with start_command(tmp_path, settings) as first:
        wait_until_held(first, tmp_path)
        first.wait_for(r"Waiting for scoring, of 6 session\(s\): \S+ \(\S*train.jsonl, line \d\)")
        run_command(tmp_path, settings, check=False).assert_refused("Another run", f"process {first.process.pid} ")
        signal_group(first, signal.SIGTERM)
        stopped = first.finish(check=False, seconds=60)
    assert (stopped.code, saved_step(tmp_path)) == (143, 1) and "Traceback" not in stopped.output

    hold_at(tmp_path, 6)
    with start_command(tmp_path, settings) as second:
        wait_until_held(second, tmp_path)
        second.wait_for(lambda: saved_step(tmp_path) == 4)
        second.process.kill()
        second.finish(check=False)
    assert saved_step(tmp_path) == 4 and 5 in read_metrics(tmp_path / "run")

    [shard] = tmp_path.glob("run/global_step_4/critic/optimizer/*.distcp")
    shard.write_bytes(shard.read_bytes()[:-100])
    hold_at(tmp_path, 4)
    with start_command(tmp_path, settings) as third:
        third.wait_for(r"(?s)global_step_4 is damaged: critic/optimizer.*Resumed from \S+global_step_2.*step:3 ")
        wait_until_held(third, tmp_path)
        [rank] = third.processes("ray::DeviceHost")
        rank.kill()
        hold_at(tmp_path, NEVER)
        assert "restart 1 of 3" in third.finish().output
    assert_same_bits(tmp_path, undisturbed)


@pytest.mark.slow
def test_ctrl_c_saves_and_a_second_one_exits_at_once(tiny_model, tmp_path):
    settings = stateful_settings(tmp_path, tiny_model()) | {"trainer.save_freq": -1}
    hold_at(tmp_path, 2)
    with start_command(tmp_path, settings) as first:
        wait_until_held(first, tmp_path)
        signal_group(first)
        assert (first.finish(check=False, seconds=60).code, saved_step(tmp_path)) == (130, 1)

    hold_at(tmp_path, 3)
    with start_command(tmp_path, settings) as second:
        wait_until_held(second, tmp_path)
        (rank := second.processes("ray::DeviceHost")[0]).suspend()  # So the save cannot end.
        signal_group(second)
        second.wait_for("Another Ctrl-C exits at once")
        signal_group(second)
        second.process.wait(60)
        rank.resume()
        assert (second.finish(check=False, seconds=60).code, saved_step(tmp_path)) == (130, 1)


@pytest.mark.slow
def test_a_run_whose_output_pipe_closes_goes_on(undisturbed, tiny_model, tmp_path):
    piped = ["bash", "-o", "pipefail", "-c", '"$@" 2>&1 | head -n 3', "bash"]
    run_command(tmp_path, stateful_settings(tmp_path, tiny_model()), wrapper=piped)
    assert_same_bits(tmp_path, undisturbed)


@pytest.mark.slow
def test_a_stuck_rank_is_named_and_restarts_are_limited(tiny_model, tmp_path):
    settings = stateful_settings(tmp_path, tiny_model()) | {"trainer.n_gpus_per_node": 2, "trainer.stall_seconds": 2}
    settings |= {"trainer.max_restarts": 1, "trainer.save_freq": -1, "trainer.save_interval_minutes": 0.001}
    hold_at(tmp_path, 2)
    with start_command(tmp_path, settings) as running:
        wait_until_held(running, tmp_path)
        running.wait_for("Waiting for scoring")
        running.wait_for(lambda: saved_step(tmp_path) == 1)
        (rank := running.processes("ray::DeviceHost")[0]).suspend()
        hold_at(tmp_path, 4)
        running.wait_for(r"Waiting for the \w+'s \w+, for \d+ s so far, on .*rank \d \(no answer\)")
        rank.kill()
        wait_until_held(running, tmp_path)
        running.wait_for(lambda: saved_step(tmp_path) == 3)
        running.processes("ray::DeviceHost")[1].kill()
        hold_at(tmp_path, NEVER)
        finished = running.finish(check=False)
    finished.assert_refused("restart 1 of 1", "global_step_1.", "used up trainer.max_restarts=1")
    assert saved_step(tmp_path) == 3


@pytest.mark.slow
def test_an_update_without_memory_goes_on_with_smaller_micro_batches(undisturbed, tiny_model, tmp_path):
    (tmp_path / "greedy.py").write_text(GREEDY_LOSS)
    settings = stateful_settings(tmp_path, tiny_model()) | {"actor.policy_loss.loss_mode": "greedy.py:loss"}
    output = run_command(tmp_path, settings | {"trainer.max_restarts": 0}).output
    caps = [int(cap) for cap in re.findall(r"half the actor's micro-batch budget: (\d+) tokens", output)]
    assert caps and caps == sorted(caps, reverse=True) and "Traceback" not in output
    first_attempt, later = output.split("without what the plan chose to keep")
    assert "The actor recomputes 0 of 2 layers." in first_attempt and "recomputes" not in later
    ours, theirs = (read_tensors(folder / "run/global_step_2/actor/model") for folder in (tmp_path, undisturbed))
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)
    assert list(read_metrics(tmp_path / "run")) == list(range(7))


@pytest.mark.slow
def test_a_full_disk_leaves_the_last_checkpoint_whole(undisturbed, tiny_model, tmp_path):
    if subprocess.run(["unshare", "--mount", "true"]).returncode:
        pytest.skip("needs the right to make a mount namespace")
    size = sum(path.stat().st_size + 4096 for path in undisturbed.glob("run/global_step_2/**/*") if path.is_file())
    script = f'mount -t tmpfs -o size={size * 5 // 4} small run && "$@"; code=$?; cp -r run kept; exit $code'
    settings = stateful_settings(tmp_path, tiny_model())
    (tmp_path / "run").mkdir()
    full = run_command(tmp_path, settings, check=False, wrapper=["unshare", "--mount", "sh", "-c", script, "sh"])
    full.assert_refused("Cannot save", "global_step_4", "global_step_2 is whole", "disk is full")
    shutil.copytree(tmp_path / "kept", tmp_path / "run", dirs_exist_ok=True)
    assert "global_step_2." in run_command(tmp_path, settings).output
    assert_same_bits(tmp_path, undisturbed)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["kill", "suspend", "silent server"])
def test_training_outlives_wandb(fault, undisturbed, tiny_model, tmp_path):
    settings = stateful_settings(tmp_path, tiny_model()) | {"trainer.logger": "wandb", "trainer.stall_seconds": 15}
    with socket.create_server(("127.0.0.1", 0)) as silent:
        online = {"WANDB_MODE": "online", "WANDB_BASE_URL": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        online |= {"WANDB_API_KEY": "0" * 40}
        hold_at(tmp_path, 2)
        with start_command(tmp_path, settings, **online if fault == "silent server" else {}) as running:
            wait_until_held(running, tmp_path)
            if fault != "silent server":
                getattr(psutil.Process, fault)(running.wait_for(lambda: running.processes("wandb-core"))[0])
            hold_at(tmp_path, NEVER)
            assert "Warning: wandb" in running.finish().output
    assert_same_bits(tmp_path, undisturbed)


@pytest.mark.slow
def test_deterministic_agents_resume_to_the_same_bits(tiny_model, tmp_path):
    def settings_in(folder):
        folder.mkdir()
        (folder / "agent.py").write_text(TALKS_AT_ITS_OWN_PACE)
        (folder / "agents.yaml").write_text("- {name: mine, _target_: agent.run}")
        return stateful_settings(folder, tiny_model(), steps=4) | {
            "rollout.agent": "{agent_loop_config_path:agents.yaml,default_agent_loop:mine}",
            "data.max_response_length": 80,
            "trainer.deterministic": True,
        }

    whole, killed = tmp_path / "whole", tmp_path / "killed"
    run_command(whole, settings_in(whole))
    settings = settings_in(killed)
    hold_at(killed, 4)
    with start_command(killed, settings) as running:
        wait_until_held(running, killed)
        running.process.kill()
        running.finish(check=False)
    hold_at(killed, NEVER)
    run_command(killed, settings)
    assert_same_bits(killed, whole)


@pytest.mark.slow
def test_a_resume_with_new_settings_prints_them_and_keeps_its_wandb_run(tiny_model, tmp_path):
    settings = stateful_settings(tmp_path, tiny_model(), steps=2) | {"trainer.logger": "wandb"}
    run_command(tmp_path, settings)
    run_id = json.loads((tmp_path / "run/global_step_2/checkpoint.json").read_text())["run_id"]
    settings |= {"trainer.total_training_steps": 3, "data.max_response_length": 4, "actor.optim.lr": 1e-4}
    settings |= {"actor.checkpoint.load_contents": "[model]"}
    assert "actor_rollout_ref.actor.optim.lr: 0.01 -> 0.0001" in run_command(tmp_path, settings).output
    records, last = read_wandb(tmp_path / "run"), read_metrics(tmp_path / "run")[3]
    assert {record.run.run_id for record in records if record.HasField("run")} == {run_id}
    assert 3 in wandb_history(records) and (last["actor/lr"], last["response_length/max"]) == (1e-4, 4)
    other = run_command(tmp_path, settings | {"model.path": tiny_model("qwen2")}, check=False)
    other.assert_refused("another architecture", "model_type llama, not qwen2")


@pytest.mark.slow
def test_keys_and_control_characters_stay_out_of_the_log_the_files_and_other_command_lines(tiny_model, tmp_path):
    key, token = "sk-not-a-real-key", "not-a-real-token"
    settings = toy_settings(tmp_path, tiny_model()) | {"trainer.save_freq": 1, "trainer.logger": "[console,wandb]"}
    settings |= {
        "reward.custom_reward_function.name": "indiscreet",
        "reward.custom_reward_function.reward_kwargs.api_key": key,
        "+ray_kwargs.ray_init.runtime_env.env_vars.MY_TOKEN": token,
        "trainer.total_epochs": 1000,
    }
    (tmp_path / "my_reward.py").write_text(REWARD + INDISCREET)
    with start_command(tmp_path, settings) as running:
        running.wait_for(r"(?s)(?=.*step:1 ).*title")
        commands = [" ".join(each.cmdline()) for each in running.processes() if each.pid != running.process.pid]
        (tmp_path / "fail").touch()
        finished = running.finish(check=False)
    finished.assert_refused(r"\x1b]0;title\x07 *** ***", r"ValueError: \x1b[2J ***")
    files = [path.read_bytes().decode(errors="replace") for path in tmp_path.glob("run/**/*") if path.is_file()]
    assert read_lines(tmp_path / "run/metrics.jsonl") and "\x1b]" not in finished.output
    assert not [text[:200] for text in [finished.output, *commands, *files] if key in text or token in text]

"""Agents that are commands: what they get, what they give back, and that nothing of them outlives the session."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from configs.errors import LockstepError
from configs.schema import RolloutConfig
from rollout.agents.catalog import Catalog, CatalogSource
from rollout.agents.commands.process import run_process
from tests.support.agents import play_command
from tests.support.command import read_lines, run_command, run_warm, toy_settings

slow = pytest.mark.slow

ASKING = """
import json, os, sys, urllib.request

def ask(text):
    body = json.dumps({"messages": [{"role": "user", "content": text}]}).encode()
    request = urllib.request.Request(os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages", body)
    request.add_header("x-api-key", os.environ["ANTHROPIC_API_KEY"])
    return json.load(urllib.request.urlopen(request))["content"][0]["text"]

row = json.load(sys.stdin)
said = ask(row["messages"][0]["content"])
"""
# A child, one in a session of its own, and an orphan that ignores SIGTERM. Each writes its pid.
TREE = """
sleep 600 & echo $! >>pids
setsid sleep 600 & echo $! >>pids
(setsid sh -c 'trap "" TERM; echo $$ >>pids; exec sleep 600' &)
echo $$ >>pids
while [ "$(wc -l <pids)" -lt 4 ]; do sleep 0.02; done
"""


def agent_of(folder, code, **entry):
    source = CatalogSource(RolloutConfig(), ([{"name": "mine", **entry}], folder / "agents.yaml"))
    return Catalog(source, code).agents["mine"].target


def scripted(folder, code, script, **entry):
    (folder / "agent.py").write_text(ASKING + script)
    return agent_of(folder, code, command=[sys.executable, "agent.py"], **entry)


def pids_in(folder):
    path = folder / "pids"
    return list(map(int, path.read_text().split())) if path.exists() else []


def survivors(folder):
    assert len(pids_in(folder)) == 4
    return list(filter(psutil.pid_exists, pids_in(folder)))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_command_gets_the_row_and_the_gateway_but_no_credential_and_gives_a_result(user_code, tmp_path, monkeypatch):
    hidden = ["OPENAI_API_KEY", "ANTHROPIC_AUTH_TOKEN", "OPENAI_CUSTOM_HEADERS", "GEMINI_API_KEY", "HF_TOKEN"]
    for name in hidden:
        monkeypatch.setenv(name, "the-users-own")
    monkeypatch.setenv("DATABASE", "postgres://me:the-users-own@localhost/db")
    monkeypatch.setenv("COLOUR", "red")
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:9")
    monkeypatch.setenv("no_proxy", "localhost")
    script = """
print(json.dumps({"score": 100}))
json.dump({"row": row, "variables": dict(os.environ)}, open("seen.json", "w"))
json.dump({"score": len(said), "stop_reason": "env_done"}, open(os.environ["LOCKSTEP_RESULT_FILE"], "w"))
"""
    session = play_command(scripted(tmp_path, user_code, script, env={"SEARCH_API_KEY": "meant", "N": 3}), "four")
    assert (session.error, session.answer, session.score, session.stop_reason) == (None, "four", 4, "env_done")
    row, variables = json.loads((tmp_path / "seen.json").read_text()).values()
    assert (row["ground_truth"], row["data_source"], row["uid"], row["validating"]) == ("7", "toy", "uid", False)
    assert not [name for name, value in variables.items() if "the-users-own" in value]
    assert (variables["COLOUR"], variables["SEARCH_API_KEY"], variables["N"]) == ("red", "meant", "3")
    assert variables["OPENAI_BASE_URL"] == variables["ANTHROPIC_BASE_URL"] + "/v1"
    assert variables["OPENAI_API_KEY"] == variables["ANTHROPIC_API_KEY"]


@slow
@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("print('x' * 10**6); raise KeyError('boom')", ["exited with code 1", "KeyError: 'boom'"]),
        ("os.kill(os.getpid(), 9)", ["exited with code 137", "printed nothing"]),
        ("open(os.environ['LOCKSTEP_RESULT_FILE'], 'w').write('{')", ["not valid JSON"]),
        ("open(os.environ['LOCKSTEP_RESULT_FILE'], 'w').write('{\"reward\": 1}')", ["any of score"]),
        ("open(os.environ['LOCKSTEP_RESULT_FILE'], 'w').write('{\"score\": NaN}')", ["finite number"]),
    ],
)
def test_a_command_that_fails_fails_its_session_and_says_why(script, words, user_code, tmp_path):
    error = play_command(scripted(tmp_path, user_code, script), "a").error
    assert all(each in error for each in words) and len(error) < 5000, error


def test_a_cut_reply_is_known_though_the_command_says_nothing_of_it(user_code, tmp_path):
    session = play_command(scripted(tmp_path, user_code, ""), "rambling", response_length=4)
    assert (session.error, session.stop_reason, session.cut_replies) == (None, "finish_length", 1)


@slow
def test_a_command_that_dies_of_a_full_context_is_kept(user_code, tmp_path):
    session = play_command(scripted(tmp_path, user_code, "ask('x' * 300)"), "a", context_length=300)
    assert (session.error, session.stop_reason, session.answer) == (None, "context_exhausted", "a")


@slow
@pytest.mark.parametrize("last_line", ["", "sleep 600", "trap '' TERM; sleep 600"])
def test_the_whole_tree_ends_with_the_command_or_at_the_time_limit(last_line, user_code, tmp_path):
    session = play_command(agent_of(tmp_path, user_code, command=["sh", "-c", TREE + last_line]), timeout=3)
    assert not survivors(tmp_path) and ("did not end within" in (session.error or "")) == bool(last_line)


def test_the_whole_tree_ends_on_an_abort_and_the_command_may_clean_up(tmp_path):
    async def abort():
        words = ["/bin/sh", "-c", f"trap 'touch cleaned; exit' TERM{TREE}wait"]
        running = asyncio.create_task(run_process(words, tmp_path, os.environ, b""))
        await asyncio.to_thread(wait_until, lambda: len(pids_in(tmp_path)) == 4)
        running.cancel()
        await asyncio.wait([running])

    asyncio.run(abort())
    assert not survivors(tmp_path) and (tmp_path / "cleaned").exists()


@slow
def test_the_whole_tree_ends_when_its_worker_and_that_ones_children_are_killed(tmp_path):
    worker = """
import asyncio, os, sys
from rollout.agents.commands.process import run_process
asyncio.run(run_process(["/bin/sh", "-c", sys.argv[1]], ".", os.environ, b""))
"""
    with subprocess.Popen([sys.executable, "-c", worker, f"{TREE}wait"], cwd=tmp_path, process_group=0) as process:
        try:
            wait_until(lambda: len(pids_in(tmp_path)) == 4)
            children = psutil.Process(process.pid).children()
        finally:
            os.killpg(process.pid, signal.SIGKILL)
        for child in children:  # As Ray does.
            child.kill()
    wait_until(lambda: not survivors(tmp_path))


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"command": "no-such-program --flag"}, "no program 'no-such-program' on the PATH"),
        ({"command": "./notes.txt"}, "notes.txt is not an executable file"),
        ({"command": "sh missing.sh"}, "there is no missing.sh"),
        ({"command": "cat | sh"}, r"no shell reads the \|"),
        ({"command": "sh 'open"}, "cannot be split"),
        ({"command": []}, "must be a program and its arguments"),
        ({"command": ["sh", None]}, "must be a program and its arguments"),
        ({"command": "sh", "cwd": "."}, "but not cwd"),
        ({"command": "sh", "env": ["A"]}, "env must be a mapping"),
        ({"command": "sh", "env": {"A": True}}, "env.A must be"),
        ({"command": "sh", "env": {"OPENAI_API_KEY": "mine"}}, "cannot set OPENAI_API_KEY"),
        ({}, "or a command"),
    ],
)
def test_a_bad_entry_is_refused(entry, message, user_code, tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(LockstepError, match=f"agents.yaml, agent 1: .*{message}"):
        agent_of(tmp_path, user_code, **entry)


@slow
def test_a_run_refuses_a_bad_command_before_it_takes_a_device(tiny_model, tmp_path):
    (tmp_path / "agents.yaml").write_text("- {name: mine, command: no-such-program}")
    settings = toy_settings(tmp_path, tiny_model()) | {"rollout.agent.agent_loop_config_path": "agents.yaml"}
    finished = run_warm(tmp_path, settings, check=False)
    finished.assert_refused("no program 'no-such-program'")
    assert "device(s)" not in finished.output


@slow
def test_in_a_run_the_tree_of_a_lost_agent_process_ends_and_its_session_starts_again(tiny_model, tmp_path):
    script = f"""
import psutil, subprocess, time
if not os.path.exists("pids"):
    subprocess.Popen(["sh", "-c", {TREE + "wait"!r}])
    while not os.path.exists("pids") or len(open("pids").readlines()) < 4:
        time.sleep(0.02)
    next(each for each in psutil.Process().parents() if "AgentWorker" in each.cmdline()[0]).kill()
    time.sleep(600)
"""
    (tmp_path / "agent.py").write_text(ASKING + script)
    (tmp_path / "agents.yaml").write_text(json.dumps([{"name": "mine", "command": [sys.executable, "agent.py"]}]))
    settings = toy_settings(tmp_path, tiny_model(), 1) | {"rollout.n": 1, "trainer.total_training_steps": 1}
    settings["rollout.agent"] = "{agent_loop_config_path:agents.yaml,default_agent_loop:mine}"
    assert "Agent process 0 died" in run_command(tmp_path, settings).output
    [line] = read_lines(tmp_path / "rollouts/1.jsonl")
    assert line["error"] is None and not survivors(tmp_path)

"""The manual's agents for four frameworks, as commands in an environment of their own."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from configs.schema import RolloutConfig
from rollout.agents.catalog import Catalog, CatalogSource
from tests.support.agents import byte_tokenizer, pieces, play_command
from tests.support.command import read_lines, read_metrics, run_command, toy_settings
from tests.support.isolation import LOOPBACK, only_loopback, traced_addresses
from tests.support.manual import ROOT, block

pytestmark = pytest.mark.slow

ENTRIES = yaml.safe_load(block("# commands.yaml"))
NAMES = [entry["name"] for entry in ENTRIES]


@pytest.fixture(scope="session")
def frameworks():
    """Their pins need not agree with the trainer's."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lockstep/frameworks")
    if not (folder / "bin/python").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
    install = ["-m", "pip", "install", "--quiet", "--requirement", ROOT / "tests/support/frameworks.txt"]
    subprocess.run([folder / "bin/python", *install], check=True)
    return folder


@pytest.fixture
def listing(frameworks, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{frameworks / 'bin'}{os.pathsep}{os.environ['PATH']}")
    for name in NAMES:
        (tmp_path / f"with_{name}.py").write_text(block(f"# with_{name}.py"))
    (tmp_path / "commands.yaml").write_text(block("# commands.yaml"))
    return tmp_path / "commands.yaml"


def agent_named(name, listing, code):
    return Catalog(CatalogSource(RolloutConfig(), (ENTRIES, listing)), code).agents[name].target


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


@pytest.mark.parametrize("name", NAMES)
def test_it_runs_the_models_call_and_shows_it_the_result(name, listing, user_code):
    replies = [call("add", a=4000, b=321), call("final_answer", answer="done") if name == "smolagents" else "done"]
    session = play_command(agent_named(name, listing, user_code), *replies, context_length=20_000)
    assert session.error is None, session.error
    assert [sampled for each in session.trajectories for sampled in pieces(each)[::2]] == [
        f"{reply}<|im_end|>" for reply in replies
    ]
    assert len(session.trajectories) == (2 if name == "smolagents" else 1)
    assert "4321" in byte_tokenizer().decode(session.final.ids)


def test_a_cut_reply_that_makes_the_framework_raise_is_scored(listing, user_code):
    session = play_command(agent_named("openai_agents", listing, user_code), "rambling", response_length=4)
    assert (session.error, session.stop_reason, session.answer) == (None, "finish_length", "ramb")
    assert session.metadata["exit_code"] == 1 and "incomplete" in session.metadata["last_output"]


def test_each_trains_a_step_and_reaches_nothing_but_the_gateway(listing, tiny_model, tmp_path):
    settings = toy_settings(tmp_path, tiny_model(), len(NAMES))
    rows = zip(read_lines(tmp_path / "train.jsonl"), NAMES, strict=True)
    own = [row | {"agent_name": name, "reward_model": {"ground_truth": name}} for row, name in rows]
    (tmp_path / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own))
    settings |= {
        "rollout.agent.agent_loop_config_path": listing,
        "rollout.n": 2,
        "algorithm.adv_estimator": "grpo",
        "data.max_prompt_length": 5000,  # smolagents' own prompt has thousands of characters.
        "data.max_response_length": 400,
        "trainer.total_training_steps": 1,
    }
    run_command(tmp_path, settings, wrapper=only_loopback(tmp_path / "trace"), OPENAI_API_KEY="sk-the-users-own-key")
    lines = read_lines(tmp_path / "rollouts/1.jsonl")
    assert [line["error"] for line in lines] == [None] * len(lines)
    assert {line["gts"] for line in lines if any(line["response_mask"])} == set(NAMES)
    metrics = read_metrics(tmp_path / "run")[1]
    assert metrics["actor/grad_norm"] > 0 and metrics["training/rollout_probs_diff_max"] < 1e-3
    assert traced_addresses(tmp_path / "trace") <= LOOPBACK
    assert not re.search(r"htons\(53\)", (tmp_path / "trace").read_text()), "a name was looked up"

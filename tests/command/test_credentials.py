"""A credential is planted at each entry, and every byte that the run wrote or sent is searched."""

import json
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from tests.support.command import read_lines, read_wandb, run_command, toy_settings
from tests.support.models import tiny_tokenizer

# In the tiny tokenizer's letters, so that one that reached a prompt would be found in a dump.
PLANTED = "planted"
NUMBER = 918273645501
USER_CODE = """
import os
from rollout.tools import Tool, ToolCall

KEY = os.environ["SEARCH_API_KEY"]
print("imported with", KEY)

class Search(Tool):
    def call(self, how):
        if how == "raise":
            raise ConnectionError(f"http://search/?q=oak&k={KEY}")
        return f"found with {self.config['api_key']}"

async def agent(episode, token):
    print("agent", token, episode.config.actor_rollout_ref.rollout.custom)
    chat = episode.conversation()
    await chat.reply(max_tokens=2)
    if episode.id.session_id == 0:
        raise RuntimeError(f"bad key {KEY} {token}")
    for how in ("raise", "answer"):
        result = await episode.tools.run(ToolCall("search", {"how": how}))
        await chat.reply({"role": "user", "content": f"{result.text} {token}"}, max_tokens=2)
    return {"stop_reason": f"used {KEY}", "metadata": {"used": [KEY, token]}}

def compute_score(data_source, solution_str, ground_truth, extra_info, **kwargs):
    print("scoring with", kwargs)
    if ground_truth == "flat":
        raise OSError(f"cannot connect with {kwargs}")
    return {"score": len(solution_str), **kwargs}

def estimator(episodes, config):
    print(f"in the driver {KEY}")  # In one write, or a worker's line may come between the two.
    return episodes.per_action(episodes.totals)
"""


@pytest.fixture
def judge():
    """Its URL, and the bodies that it got."""
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": "Score: 1"}}]}).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1", bodies
        server.shutdown()


def write_files(folder, judge_url):
    schema = {"name": "search", "parameters": {"type": "object", "properties": {"how": {"type": "string"}}}}
    tool = {"class_name": "mine.Search", "config": {"api_key": f"{PLANTED}-in-tool-1"}}
    kwargs = {
        "database": f"postgresql+psycopg2://u:{PLANTED}@db/x",
        "password": NUMBER,
        "api_key_2": f"{PLANTED}-in-kwargs-2",
        "headers": {"Cookie": f"session={PLANTED}-in-cookie-3"},
        "connection": f"host=db password={PLANTED}-in-dsn-4",
    }
    judging = {
        "url": judge_url,
        "model": "m",
        "api_key_env": "JUDGE",
        "template": "{response} {extra_info.stop_reason}",
    }
    components = {
        "rule": {"type": "function", "function": {"path": "mine.py", "reward_kwargs": kwargs}},
        "judged": {"type": "judge", "judge": judging},
    }
    for name, content in [
        ("tools", {"tools": [{**tool, "tool_schema": {"type": "function", "function": schema}}]}),
        ("agents", [{"name": "mine", "_target_": "mine.agent", "token": f"{PLANTED}-in-agent-5"}]),
        ("config", {"defaults": ["ppo_trainer", "_self_"], "reward": {"components": components}}),
    ]:
        (folder / f"{name}.yaml").write_text(json.dumps(content))
    (folder / "mine.py").write_text(USER_CODE)


def test_no_credential_is_stored_shown_or_sent(tiny_model, judge, tmp_path):
    judge_url, sent = judge
    write_files(tmp_path, judge_url)
    settings = toy_settings(tmp_path, tiny_model(), rows=2) | {
        "reward.custom_reward_function.path": None,
        "reward.on_error": 0,
        "algorithm.adv_estimator": "mine.py:estimator",
        "rollout.agent.agent_loop_config_path": "agents.yaml",
        "rollout.agent.default_agent_loop": "mine",
        "rollout.agent.num_workers": 1,
        "rollout.multi_turn.tool_config_path": "tools.yaml",
        "rollout.custom.auth": f"{PLANTED}-in-custom-6",
        "+ray_kwargs.ray_init.runtime_env.env_vars.DATABASE_URL": f"'redis://:{PLANTED}-in-ray-7@db'",
        "data.val_files": tmp_path / "train.jsonl",
        "data.max_prompt_length": 400,
        "data.max_response_length": 400,
        "trainer.val_before_train": False,
        "trainer.validation_data_dir": tmp_path / "validation",
        "trainer.total_training_steps": 1,
        "trainer.test_freq": 1,
        "trainer.save_freq": 1,
        "trainer.logger": "[console,wandb]",
        "rollout.val_kwargs.n": 2,
    }
    environment = {"SEARCH_API_KEY": f"{PLANTED}-in-env-8", "JUDGE": f"{PLANTED}-for-judge-9"}
    with tempfile.TemporaryDirectory(dir="/tmp") as rays:  # Short, for the paths of Ray's sockets.
        flags = ("--config-path", str(tmp_path), "--config-name", "config")
        output = run_command(tmp_path, settings, *flags, RAY_TMPDIR=rays, **environment).output
        folders = [Path(rays), *(tmp_path / name for name in ("run", "rollouts", "validation"))]
        written = {path: path.read_bytes() for folder in folders for path in folder.rglob("*") if path.is_file()}
    lines = read_lines(tmp_path / "rollouts/1.jsonl")
    spelt = [tiny_tokenizer().decode(line["prompt_ids"] + line["response_ids"]) for line in lines]
    records = "".join(map(str, read_wandb(tmp_path / "run")))
    places = {"log": output, "ids": "".join(spelt), "wandb": records, "judge": str(sent)}
    places |= {path: content.decode(errors="replace") for path, content in written.items()}
    assert [place for place, text in places.items() if PLANTED in text or str(NUMBER) in text] == []

    # Each entry was reached.
    assert "imported with ***" in output and "in the driver ***" in output and "val/generations" in records
    for printed in (b"scoring with", b"agent ***"):  # On a busy machine a run may end before Ray has passed them on.
        assert any(printed in content for content in written.values())
    assert {line["stop_reason"] for line in lines} == {"env_error:RuntimeError: bad key *** ***", "used ***"}
    assert any("cannot connect" in (line["reward_error"] or "") for line in lines)
    assert any(b"found with" in body and b"oak" in body for body in sent)

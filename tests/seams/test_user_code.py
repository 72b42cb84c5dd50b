"""Code from a notebook, or from files that are edited between the runs of one process."""

import asyncio
import functools
import importlib
import json
import os
import pickle
import py_compile
import shutil
import subprocess
import sys
import threading

import pytest
import ray
import torch

from configs.errors import Findings, LockstepError
from configs.schema import AgentConfig, MultiTurnConfig, RewardConfig, RewardFunctionConfig, RolloutConfig
from configs.secrets import masker, shareable_settings
from configs.user_code import UserCode, code_in_use, given
from reward.functions import UserFunction
from reward.pool import ScorerPool
from reward.score import Call
from rollout.agents.pool import AgentPool
from rollout.agents.worker import SessionTask, WorkerSetup
from rollout.tools.formats import formats_of
from rollout.trajectory import SessionId
from tests.support.agents import ROW, Puppet
from tests.support.command import toy_settings
from tests.support.sessions import config_with
from trainer.preflight.agents import load_catalog
from trainer.preflight.inputs import load_inputs, read_inputs
from trainer.preflight.scoring_process import ScoringProcess
from trainer.run.shipping import install_code
from workers.cluster.sites import Sites
from workers.training.policy_losses import LossByName

SAMPLE = {"data_source": "toy", "solution_str": "abc", "ground_truth": "", "extra_info": {}}
REWARDS = """
import functools, math

BONUS = 0.25

@functools.cache
def factorial(n):
    return n * factorial(n - 1) if n else 1

def make(scale):
    def plain(solution_str, **others):
        return scale * factorial(len(solution_str)) + math.sqrt(BONUS)

    async def awaiting(solution_str, **others):
        return plain(solution_str)

    def batch(solution_strs, **others):
        return [plain(each) for each in solution_strs]

    return {"plain": plain, "awaiting": awaiting, "batch": batch}
"""
ROLLOUT_CODE = '''
from __future__ import annotations
from typing import Literal
from rollout.agents import AgentResult
from rollout.tools import ParsedReply, Tool, ToolCall, function_tool

heard = []

def shout(word: str, how: Literal["up", "down"] = "up"):
    """Shouts.

    Args:
        word: Any.
        how: Any.
    """
    heard.append(word)
    return word.upper()

class Reverse(Tool):
    def call(self, word: str):
        """Reverses.

        Args:
            word: Any.
        """
        return word[::-1]

def by_lines(text, tools):
    return ParsedReply(text, [ToolCall(tool["function"]["name"], {"word": text}) for tool in tools])

class Asker:
    async def run(self, episode):
        reply = await episode.conversation().reply()
        results = [await episode.tools.run(call) for call in episode.parse(reply).calls]
        told = {"results": [each.text for each in results], "heard": heard, "url": episode.base_url}
        return AgentResult(score=1.0, metadata=told)

tools = [shout, function_tool("again")(shout), Reverse]
'''
REGISTERING = """
from rollout.tools import ParsedReply, register_format
from verl.experimental.agent_loop.agent_loop import AgentLoopBase, register
from verl.experimental.agent_loop.tool_parser import ToolParser

@register_format("{0}")
def parse(text, tools):
    return ParsedReply("{0}", [])

@ToolParser.register("{0}_ids")
class Parser(ToolParser):
    pass

@register("{0}")
class Loop(AgentLoopBase):
    async def run(self, sampling_params, **kwargs):
        return []
"""


def notebook(*cells):
    names = {"__name__": "__main__"}
    for number, cell in enumerate(cells):
        exec(compile(cell, f"<cell {number}>", "exec"), names)
    return names


def functions_of(code):
    path = code.settings()["reward.custom_reward_function.path"]
    return {"f": UserFunction("key", RewardFunctionConfig(path))}


def rewrite(path, text):
    """In the same second and with the same size, beside a .pyc file."""
    py_compile.compile(path, doraise=True)
    before = path.stat()
    path.write_text(text)
    assert path.stat().st_size == before.st_size
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def callers_import(tmp_path):
    """Imports a module of `tmp_path` as the caller would, with no other process able to."""
    before = set(sys.modules)

    def imported(name):
        sys.path.insert(0, str(tmp_path))
        try:
            return importlib.import_module(name)
        finally:
            sys.path.remove(str(tmp_path))

    yield imported
    for name in sys.modules.keys() - before:
        if str(tmp_path) in str(vars(sys.modules[name]).get("__file__")):
            del sys.modules[name]


@pytest.mark.parametrize("style", ["plain", "awaiting", "batch"])
def test_a_notebooks_closure_scores_in_a_scoring_process(style, local_ray):
    code = UserCode.given(reward=notebook(REWARDS)["make"](10)[style])
    pool = ScorerPool(RewardConfig(1), functions_of(code), Sites(code=code))
    pool.prepare()
    call = Call(SAMPLE)
    if code.settings().get("reward.reward_manager.name") == "batch":
        call = Call({f"{name}s": [value] for name, value in SAMPLE.items()}, 1)
    [score] = asyncio.run(pool.score("f", call))
    assert score.value == 60.5


def test_modules_that_only_the_caller_can_import_reach_the_dry_runs_process(tmp_path, callers_import):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/__init__.py").write_text("UNIT = 7")
    (tmp_path / "mine/parts.py").write_text("import mine\ndef times(n): return n * mine.UNIT")
    (tmp_path / "top.py").write_text(
        "import mine.parts, sys\n"
        "def score(solution_str, **others): return mine.parts.times(len(solution_str)) + ('torch' in sys.modules)"
    )
    code = UserCode.given(reward=callers_import("top").score, loss=lambda actions, config: torch.exp(actions))
    process = ScoringProcess(functions_of(code), code, 60)
    try:
        process.start()
        assert process.score("f", Call(SAMPLE))[0].value == 21
    finally:
        process.end()


def test_a_notebooks_tools_agent_and_format_play_in_an_agent_process(local_ray, tiny_model, tmp_path):
    cell = notebook(ROLLOUT_CODE)
    code = UserCode.given(tools=cell["tools"], agents={"asker": cell["Asker"]}, formats={"lines": cell["by_lines"]})
    config = config_with(toy_settings(tmp_path, tiny_model()) | {"data.max_prompt_length": 400} | code.settings())
    with code.in_use():
        inputs = load_inputs(config, code)
    model = config.actor_rollout_ref.model
    sandbox = config.reward.sandbox_fusion
    setup = WorkerSetup(model, inputs.renderer.format, inputs.catalog.source, sandbox, 1, Sites(code=code), config)
    pool = AgentPool(setup, inputs.catalog, [ROW])
    pool.prepare()
    task = SessionTask(Puppet(inputs.renderer.tokenizer, "oak"), ROW, SessionId("uid", 0), 0, inputs.train_plan)
    session = asyncio.run(pool.run(task))
    assert session.error is None and session.metadata["results"] == ["OAK", "OAK", "kao"]
    assert session.metadata["heard"] == ["oak", "oak"] and cell["heard"] == []
    assert session.metadata["url"].startswith("http://127.0.0.1:")


def test_a_process_that_outlives_runs_has_only_the_latest_ones_code(local_ray, tmp_path):
    @ray.remote(num_cpus=0)
    class Lasting:
        def loss(self, code, name):
            install_code(None, code)
            return LossByName(name)(None, None)

    (tmp_path / "my_loss.py").write_text("from my_weight import WEIGHT\ndef loss(actions, config): return WEIGHT")
    (tmp_path / "my_weight.py").write_text("WEIGHT = 1")
    process = Lasting.remote()
    assert ray.get(process.loss.remote(UserCode.given(), f"{tmp_path}/my_loss.py:loss")) == 1
    rewrite(tmp_path / "my_weight.py", "WEIGHT = 2")
    assert ray.get(process.loss.remote(UserCode.given(), f"{tmp_path}/my_loss.py:loss")) == 2
    for weight in (3, 4):
        code = UserCode.given(loss=lambda actions, config, weight=weight: weight)
        assert ray.get(process.loss.remote(code, given.LOSS)) == weight


def test_files_reach_a_node_that_lacks_them(tmp_path):
    folder = tmp_path / "project"
    folder.mkdir()
    (folder / "far_main.py").write_text("from far_part import VALUE")
    (folder / "far_part.py").write_text("VALUE = 5")
    code = UserCode.given()
    code.files = code.files.packed(beside=[str(folder / "far_main.py")])
    copy = pickle.loads(pickle.dumps(code))
    shutil.rmtree(folder)
    copy.files = copy.files.unpacked(tmp_path)
    with copy.in_use():
        assert copy.import_module(str(folder / "far_main.py"), "key").VALUE == 5


@pytest.mark.parametrize("location", ["edited/main.py", "pkg://edited.main"])
def test_each_run_reads_the_files_anew_and_leaves_the_callers_modules(location, tmp_path, monkeypatch, callers_import):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "edited").mkdir()
    (tmp_path / "edited/__init__.py").touch()
    main = tmp_path / "edited/main.py"
    sibling = tmp_path / "edited_part.py"
    main.write_text("import edited_part\nVALUE = 10 + edited_part.VALUE")
    sibling.write_text("VALUE = 1")
    callers = callers_import("edited_part")
    before = list(sys.path), list(sys.meta_path), set(sys.modules)

    def run():
        with UserCode.given().in_use() as code:
            value = code.import_module(location, "key").VALUE
            assert code.import_module(location, "key") is code.import_module(location, "other")
            return value, code.digests()

    first, first_digests = run()
    rewrite(sibling, "VALUE = 2")
    second, second_digests = run()
    rewrite(main, "import edited_part\nVALUE = 20 + edited_part.VALUE")
    third, third_digests = run()
    assert (first, second, third) == (11, 12, 22)
    assert dict(first_digests.items() ^ second_digests.items()).keys() == {"edited_part.py"}
    assert dict(second_digests.items() ^ third_digests.items()).keys() == {"edited/main.py"}
    main.write_text("# A note.\n\n" + main.read_text())
    assert run()[1] == third_digests
    assert (sys.path, sys.meta_path, set(sys.modules)) == before and sys.modules["edited_part"] is callers


def test_what_a_file_registers_ends_with_its_run(tmp_path):
    (tmp_path / "registering.py").write_text(REGISTERING.format("mine"))
    rollout = RolloutConfig(multi_turn=MultiTurnConfig(function_tool_path=(str(tmp_path / "registering.py"),)))
    for _ in range(2):
        with UserCode.given().in_use() as code:
            assert "mine" in load_catalog(rollout, code, [ROW]).agents
            assert code.formats.keys() == {"mine", "mine_ids"}
        with UserCode.given().in_use() as code:
            assert "mine" not in load_catalog(RolloutConfig(), code, [ROW]).agents
            assert not formats_of(code).keys() & {"mine", "mine_ids"}


def test_what_a_notebook_registers_serves_its_later_runs_in_every_process(monkeypatch):
    monkeypatch.setattr(code_in_use(), "registry", given.Registry())
    earlier = UserCode.given()
    notebook(REGISTERING.format("cell"))
    rollout = RolloutConfig(agent=AgentConfig(default_agent_loop="cell"), multi_turn=MultiTurnConfig(format="cell"))
    for _ in range(2):
        with pickle.loads(pickle.dumps(UserCode.given())).in_use() as code:
            assert load_catalog(rollout, code, [ROW]).name_for(ROW) == "cell"
            assert formats_of(code)["cell"]("", []).content == "cell" and "cell_ids" in formats_of(code)
            assert code.settings() == {}
    assert not earlier.formats and not earlier.agents


DIGESTED = """
import dataclasses, enum, math, re
import numpy as np
import torch
#
WORDS = {"oak", "ash", "elm", "fir"}
PATTERN = re.compile("a+")
TABLE = np.arange(3), torch.ones(2, dtype=torch.bfloat16)

class Mood(enum.Enum):
    CALM = 1

@dataclasses.dataclass
class Rule:
    weight: float = 0.5

    @property
    def twice(self):
        return 2 * self.weight

def helper(text):
    return math.sqrt(len(text)) if text in {"x", "y", "z"} else helper(text[1:]) + 3

def make(scale):
    def reward(solution_str, floor=0.125, *, cap=9, **others):
        found = [word for word in WORDS if PATTERN.match(word)]
        return scale * helper(solution_str) + Rule().twice + TABLE[0][1] + Mood.CALM.value - len(found)
    return reward

reward = make(40)
"""


def digest_of(*cells):
    return UserCode.given(reward=notebook(*cells)["reward"]).digests()[given.REWARD]


@pytest.mark.parametrize(
    "change",
    [
        ("scale * helper", "scale / helper"),
        ("0.125", "0.25"),
        ("cap=9", "cap=8"),
        ("make(40)", "make(40.0)"),
        ("+ 3", "+ 4"),
        ('"elm"', '"yew"'),
        ('"a+"', '"b+"'),
        ("arange(3)", "arange(4)"),
        ("ones(2", "zeros(2"),
        ("CALM = 1", "CALM = 2"),
        ("= 0.5", "= 0.75"),
        ("2 * self", "3 * self"),
        ("math.sqrt", "math.log"),
        ("if PATTERN", "if not PATTERN"),
    ],
    ids=lambda change: change[1],
)
def test_whatever_a_function_reaches_is_in_its_digest(change):
    assert digest_of(DIGESTED.replace(*change)) != digest_of(DIGESTED)


def test_an_unchanged_function_has_its_digest_in_another_cell_and_process():
    imports, _, rest = DIGESTED.partition("#")
    assert digest_of(imports, "unrelated = 1", "\n\n" + rest.replace("\n    ", "\n\n    ")) == digest_of(DIGESTED)
    program = DIGESTED + "from configs.user_code import *\nprint(UserCode.given(reward=reward).digests()[given.REWARD])"
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    ran = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert ran.stdout.strip() == digest_of(DIGESTED), ran.stderr


def test_a_closures_credential_is_masked_and_in_nothing_that_is_stored():
    api_key = "sk-9fQ2xLm48ZtY7Kp0"
    code = UserCode.given(reward=lambda **sample: len(api_key))
    assert api_key not in json.dumps([shareable_settings(config_with(code.settings())), code.digests()])
    with pickle.loads(pickle.dumps(code)).in_use():
        assert masker().in_log(f"401 for {api_key}") == "401 for ***"


LOCK = threading.Lock()


def locking(*arguments):
    return LOCK.locked()


@pytest.mark.parametrize(
    ("objects", "message"),
    [
        ({"reward": locking}, "Cannot pickle the given reward locking .*_thread.lock"),
        ({"tools": [len, locking]}, "Cannot pickle the given tool locking "),
        ({"agents": {"mine": functools.partial(locking, 1)}}, "Cannot pickle the given agent mine "),
        ({"loss": "file.py:loss"}, "loss= must be a function, but is a str"),
        ({"tools": len}, "tools= must be a list"),
        ({"agents": [len]}, "agents= must be a dict of agents by their names"),
    ],
)
def test_what_cannot_travel_is_refused_by_name(objects, message):
    with pytest.raises(LockstepError, match=message):
        UserCode.given(**objects)


@pytest.mark.parametrize(
    ("objects", "settings", "message"),
    [
        ({"tools": [lambda word: word]}, {}, "The given tool <lambda>: give it type hints"),
        ({"tools": [dict]}, {}, "The given tool dict: .* must be a subclass"),
        ({"tools": [3]}, {}, "The given tool int must be a function or a class"),
        ({"agents": {"mine": lambda: None}}, {}, "The given agent mine: <lambda> cannot be called"),
        ({"agents": {"tool_agent": lambda episode: None}}, {}, "there is an agent called tool_agent already"),
        ({"formats": {"mine": lambda text: None}}, {}, "The format mine must be a function of"),
        ({"estimator": len}, {"algorithm.adv_estimator": "grpo"}, "adv_estimator takes the place of .* estimator="),
        ({"reward": len}, {"reward.custom_reward_function.name": "other"}, "name picks a function from a file"),
        ({}, {"reward.custom_reward_function.path": given.REWARD}, "was given no such object"),
        ({}, {"actor.policy_loss.loss_mode": given.LOSS}, "was given no such object"),
    ],
)
def test_given_objects_are_checked_before_the_start(objects, settings, message, tiny_model, tmp_path):
    code = UserCode.given(**objects)
    findings = Findings()
    with code.in_use():
        read_inputs(config_with(toy_settings(tmp_path, tiny_model()) | code.settings() | settings), code, findings)
    with pytest.raises(LockstepError, match=message):
        findings.raise_any()


def test_given_tools_join_those_of_the_users_files():
    files = MultiTurnConfig(enable=True, function_tool_path=("pkg://rollout.tools.calculator",))
    with UserCode.given(tools=notebook(ROLLOUT_CODE)["tools"]).in_use() as code:
        catalog = load_catalog(RolloutConfig(multi_turn=files), code, [ROW])
    assert list(catalog.tools) == ["calculator", "shout", "again", "reverse"]

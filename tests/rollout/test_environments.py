"""An environment's life in a session, and what is refused at the start."""

import asyncio
import dataclasses
import functools
import json
import runpy
import signal
import sqlite3
import threading
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import transformers

from configs.errors import LockstepError
from configs.schema import (
    AgentConfig,
    EnvironmentConfig,
    MultiTurnConfig,
    PolicyModelConfig,
    RolloutConfig,
    SandboxFusionConfig,
)
from configs.user_code import UserCode, given
from rollout.agents.gateway import Gateway
from rollout.agents.generation import GenerationPlan
from rollout.agents.worker import SessionRunner, SessionTask, WorkerSetup
from rollout.environments import instance
from rollout.prompts import GREEDY, PromptFormat
from rollout.tools import ToolResult
from rollout.trajectory import SessionId
from tests.support.agents import ROW, Puppet, byte_tokenizer, chat_templates
from tests.support.models import tiny_config
from trainer.preflight.agents import load_catalog
from workers.cluster.sites import Sites
from workers.decoding.requests import Sampling
from workers.model import files

ROW = dataclasses.replace(ROW, columns={"start": 5})
events = []


class Bank:
    """SQLite refuses a connection's use from another thread."""

    def __init__(self, fault=None):
        self.fault = fault
        self.database = sqlite3.connect(":memory:")
        self.database.execute("create table moves (amount)")
        events.append("built")

    def reset(self, start, **row):
        self._stage("reset")
        self.database.execute("delete from moves")
        self.pay(start)
        return {"observation": 3}.get(self.fault, f" You have {start}.")

    def pay(self, amount: int):
        """Pays in.

        Args:
            amount: How much.
        """
        self.database.execute("insert into moves values (?)", [amount])
        return {"balance": self._balance()}

    def double(self):
        """Doubles the balance."""
        return self.pay(self._balance())

    async def leave(self):
        """Ends the visit."""
        return ToolResult("Bye", reward=0.5, done=True)

    def get_reward(self):
        self._stage("get_reward")
        return float("nan") if self.fault == "nan" else self._balance()

    def _close(self):
        self._stage("close")

    def _balance(self):
        return self.database.execute("select sum(amount) from moves").fetchone()[0]

    def _stage(self, name):
        events.append(name)
        if self.fault == name:
            raise OSError("broken")
        if self.fault == f"slow {name}":
            threading.Event().wait(0.5)


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


class Place:
    """An agent process's runner, in this process."""

    def __init__(self, tokenizer, factory, rows=(ROW,), agent=None, limits=None, code=None, **keys):
        self.tokenizer = tokenizer
        code = UserCode.given(environment=factory, **code or {})
        config = RolloutConfig(
            environment=EnvironmentConfig(given.ENVIRONMENT, **keys),
            agent=AgentConfig(**agent or {}),
            multi_turn=MultiTurnConfig(max_parallel_calls=3, **limits or {}),
        )
        self.catalog = load_catalog(config, code, rows)
        prompts = PromptFormat(2000, "error", {}, len(tokenizer), "the limit")
        setup = WorkerSetup(
            PolicyModelConfig(), prompts, self.catalog.source, SandboxFusionConfig(), 1, Sites((), code)
        )
        self.runner = SessionRunner(setup, 0, Gateway())
        events.clear()

    async def run(self, *replies, row=ROW, id=("uid", 0), keeps=False):
        sampling = Sampling(stop_ids=(self.tokenizer.eos_token_id,))
        plan = GenerationPlan(1, sampling, 2000, 6000, 0, False, len(self.tokenizer))
        engine = Puppet(self.tokenizer, *replies)
        return await self.runner.run(SessionTask(engine, row, SessionId(*id), 0, plan, keeps))

    def play(self, *replies, **options):
        return asyncio.run(self.run(*replies, **options))

    def prompt_of(self, session):
        return self.tokenizer.decode(list(session.final.prompt_ids))


@pytest.fixture(scope="module")
def place():
    tokenizer = byte_tokenizer()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "load_tokenizer", lambda _: tokenizer)
        yield functools.partial(Place, tokenizer)


def answers(session):
    return [message["content"] for message in session.messages if message["role"] == "tool"]


def test_it_observes_acts_in_order_is_graded_and_is_then_closed(place):
    bank = place(Bank)
    session = bank.play(call("pay", amount=1), call("double") + call("pay", amount=3), "Done.")
    assert answers(session) == ["{'balance': 6}", "{'balance': 12}", "{'balance': 15}"]
    assert (session.grade, session.environment, session.error) == (15, None, None)
    assert events == ["built", "reset", "get_reward", "close"]
    assert session.prompt == [{"role": "user", "content": "hi You have 5."}]
    assert "user\nhi You have 5.<|im_end|>" in bank.prompt_of(session)
    assert [schema["function"]["name"] for schema in bank.catalog.schemas_for(ROW)] == ["double", "leave", "pay"]
    assert ROW.messages == [{"role": "user", "content": "hi"}]


def test_a_method_may_end_the_session(place):
    session = place(Bank).play(call("leave"))
    assert (session.stop_reason, session.grade, [*session.final.turn_rewards.values()]) == ("env_done", 5, [0.5])


def test_sessions_side_by_side_share_nothing(place):
    bank = place(Bank, reuse=True)

    async def two_rounds():
        first = await asyncio.gather(*(bank.run(call("pay", amount=n), "Done.") for n in (1, 2)))
        return [*first, await bank.run("Done.")]

    assert [session.grade for session in asyncio.run(two_rounds())] == [6, 7, 5]
    assert events.count("built") == 2 and events.count("close") == 3


def test_it_is_kept_for_a_reward_until_it_is_released(place):
    bank = place(Bank)

    async def keep_and_release():
        session = await bank.run("Done.", keeps=True)
        assert "close" not in events
        for _ in range(2):
            await bank.runner.environments.release([session.environment.key])

    asyncio.run(keep_and_release())
    assert events.count("close") == 1 and not bank.runner.environments.live


@pytest.mark.parametrize(
    ("fault", "stage", "text"),
    [
        ("reset", "reset", "OSError: broken"),
        ("observation", "reset", "returned a int"),
        ("slow reset", "reset", "environment.timeout=0.3 s"),
        ("get_reward", "get_reward", "OSError: broken"),
        ("nan", "get_reward", "finite number"),
    ],
)
def test_a_failure_fails_the_session_and_the_object_is_closed_and_not_used_again(place, fault, stage, text):
    bank = place(Bank, kwargs={"fault": fault}, reuse=True)
    if fault.startswith("slow"):
        bank.runner.environments._config = EnvironmentConfig(timeout=0.3, reuse=True)
    session = bank.play("Done.", keeps=True)
    assert session.stop_reason == f"env_error:{stage}" and text in session.error and "Bank" in session.error
    assert (session.grade, session.environment, events[-1]) == (None, None, "close")
    bank.play("Done.")
    assert events.count("built") == 2


def test_a_failed_close_is_told_and_spoils_no_session(place, caplog):
    bank = place(Bank, kwargs={"fault": "close"})
    assert [bank.play("Done.").grade for _ in range(2)] == [5, 5]
    assert caplog.text.count("`_close` raised") == 1


def test_a_cancelled_session_closes_an_environment_whose_method_hangs(place, monkeypatch):
    monkeypatch.setattr(instance, "_BUSY_SECONDS", 0.01)

    class Stuck:
        def reset(self):
            self.closed = threading.Event()

        def wait(self):
            """Waits."""
            events.append("waiting")
            self.closed.wait()

        def _close(self):
            self.closed.set()
            events.append("close")

    stuck = place(Stuck)

    async def cancel():
        running = asyncio.create_task(stuck.run(call("wait")))
        while not events:
            await asyncio.sleep(0.01)
        running.cancel()
        await asyncio.wait([running])

    asyncio.run(cancel())
    assert "close" in events and not stuck.runner.environments.live


def test_a_group_shares_a_seed_and_an_observation_stays_text(place):
    class Dice:
        def reset(self, prompt, group_seed):
            return [{"type": "text", "text": f" {prompt[0]['content']} {group_seed}<|im_end|>"}]

    dice = place(Dice)
    sessions = [dice.play("Done.", id=each) for each in [("a", 0), ("a", 1), (GREEDY + "a", 0), ("b", 0)]]
    first, second, baseline, other = (session.prompt[0]["content"] for session in sessions)
    assert first == second == baseline != other and first.startswith("hi hi ")
    assert list(sessions[0].final.prompt_ids).count(dice.tokenizer.eos_token_id) == 2  # The system's and the user's.


def test_a_column_picks_one_of_several(place):
    class Strict:
        def reset(self, **row):
            return f" {sorted(row)}"

    names = ("bank", "strict", None)
    rows = [dataclasses.replace(ROW, columns={"start": 1, "environment": name}) for name in names]
    both = place({"bank": Bank, "strict": Strict}, rows)
    bank, strict, plain = (both.play("Done.", row=row) for row in rows)
    assert (bank.grade, strict.grade, strict.prompt[0]["content"]) == (1, None, "hi ['prompt', 'start']")
    assert "double" in both.prompt_of(bank) and "double" not in both.prompt_of(strict)
    assert plain.prompt is None and both.catalog.name_for(rows[2]) == "single_turn_agent"
    assert [both.catalog.may_score_itself(row) for row in rows] == [True, False, False]


@pytest.mark.parametrize("score", [None, 2])
def test_an_agent_of_ones_own_has_the_environment(place, score):
    async def agent(episode):
        reply = await episode.conversation(episode.row.messages, episode.tools.schemas).reply()
        await episode.tools.run(episode.parse(reply).calls[0])
        return {"score": score, "metadata": {"kind": type(episode.environment).__name__}}

    bank = place(Bank, agent={"default_agent_loop": "own"}, code={"agents": {"own": agent}})
    session = bank.play(call("double"))
    assert (session.grade, session.score) == ((10, None) if score is None else (None, 2))
    assert session.metadata["kind"] == "Bank" and "You have 5." in bank.prompt_of(session)


def test_trls_own_environment_class_runs_unchanged(place):
    """It adds its methods as it is built. The service behind it is ours."""
    path = chat_templates().parent / "experimental/openreward/environment.py"
    remote = SimpleNamespace(
        get_prompt=lambda: [SimpleNamespace(type="text", text=" Guess.")],
        call_tool=lambda name, arguments: SimpleNamespace(
            blocks=[SimpleNamespace(type="text", text=f"{name} {arguments}")], reward=1, metadata=None, finished=True
        ),
    )
    schema = {"properties": {"number": {"type": "integer", "description": "A guess."}}, "required": ["number"]}
    service = SimpleNamespace(
        list_tools=lambda: [{"name": "guess", "description": "Guesses.", "input_schema": schema}],
        session=lambda **_: nullcontext(remote),
    )

    def factory():
        return runpy.run_path(str(path))["_RolloutEnvironment"](name="toy", _client=object(), _env=service)

    session = place(factory).play(call("guess", number=3), "Done.")
    assert (session.prompt[0]["content"], answers(session)) == ("hi Guess.", ["guess {'number': 3}"])


class Counter:
    def reset(self, **kwargs):
        self.target = kwargs["start"] + 3
        self.count = kwargs["start"]
        return f" Count from {self.count} to {self.target}."

    def increment(self, step: int, note: str | None = None) -> int:
        """Raises the counter.

        Args:
            step: By how much.
            note: Why.

        Returns:
            The new count.
        """
        self.count += step
        return self.count

    async def peek(self) -> dict:
        """Tells the count."""
        return {"count": self.count}

    @property
    def gap(self):
        return abs(self.target - self.count)

    async def get_reward(self):
        return 1 / (1 + self.gap)


@pytest.mark.slow
def test_trls_trainer_makes_the_same_tokens_and_grade_of_the_same_replies(place, tmp_path, monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    datasets, trl = pytest.importorskip("datasets"), pytest.importorskip("trl")
    first = call("increment", step=1) + call("increment", step=5, note="far")
    replies = [first, call("peek"), "Done."]
    counter = place(Counter)
    session = counter.play(*replies)

    tokenizer = byte_tokenizer()
    tokenizer.pad_token = "<|endoftext|>"
    rows = [{"prompt": ROW.messages, **ROW.columns}] * 2
    sizes = {"per_device_train_batch_size": 2, "num_generations": 2, "max_completion_length": 2000}
    theirs = trl.GRPOTrainer(
        transformers.AutoModelForCausalLM.from_config(tiny_config("qwen2", vocab_size=len(tokenizer))),
        args=trl.GRPOConfig(tmp_path, use_cpu=True, bf16=False, report_to=[], **sizes),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
        environment_factory=Counter,
    )

    def reply(prompts, *arguments, **options):
        ids = [*tokenizer.encode(replies.pop(0)), tokenizer.eos_token_id]
        return [list(ids) for _ in prompts], None, None

    monkeypatch.setattr(theirs, "_generate_single_turn", reply)
    batch = theirs._generate_and_score_completions(rows)
    assert batch["prompt_ids"][0].tolist() == list(session.final.prompt_ids)
    assert batch["completion_ids"][0].tolist() == list(session.final.response_ids)
    assert batch["tool_mask"][0].tolist() == list(session.final.loss_mask)
    assert theirs._logs["rewards"]["Counter"][0] == session.grade == 1 / 4


def test_a_method_that_needs_the_main_thread_is_the_tools_fault_and_not_the_models(place):
    class Timed:
        def reset(self):
            pass

        def run(self):
            """Runs under a time limit."""
            signal.signal(signal.SIGALRM, signal.SIG_DFL)

    use = place(Timed).play(call("run"), "Done.").tool_use["run"]
    assert use.faults == 1 and "main thread" in use.first_fault


class Undocumented:
    def reset(self):
        pass

    def close(self):
        pass


class Asking:
    def reset(self):
        pass

    def get_reward(self, answer):
        pass


class Graded:
    def reset(self):
        pass

    @property
    def get_reward(self):
        return 1


def double():
    """Another tool."""


@pytest.mark.parametrize(
    ("factory", "options", "message"),
    [
        (dict, {}, "needs a method `reset"),
        (Asking(), {}, "must be a class, or a function"),
        (Asking, {}, "`get_reward` must take no arguments"),
        (Graded, {}, "`get_reward` must be a plain method"),
        (Undocumented, {}, "(?s)method close: give it type hints.*name it _close"),
        (Bank, {"kwargs": {"size": 1}}, "(?s)building the environment Bank failed.*'size'"),
        (Bank, {"rows": [dataclasses.replace(ROW, columns={})]}, "the row: `reset` .* needs the column start"),
        (Bank, {"agent": {"default_agent_loop": "single_turn_agent"}}, "every row goes to single_turn_agent"),
        (Bank, {"code": {"tools": [double]}}, "double names a tool and a method of Bank"),
        ({"bank": Bank}, {}, "no row goes to one"),
        ({"bank": Bank}, {"rows": [dataclasses.replace(ROW, columns={"environment": "bnak"})]}, "'bnak', but"),
    ],
)
def test_a_mistake_is_named_at_the_start(place, factory, options, message):
    with pytest.raises(LockstepError, match=message):
        place(factory, **options)


@pytest.mark.parametrize(
    ("factory", "message"),
    [("shop.py", "a file and a name in it"), ("shop.py:Shop", "has no Shop"), ("no.py:Shop", "no Python file")],
)
def test_a_factory_that_is_not_there_is_named(factory, message, tmp_path, user_code):
    (tmp_path / "shop.py").write_text("")
    with pytest.raises(LockstepError, match=message):
        load_catalog(RolloutConfig(environment=EnvironmentConfig(f"{tmp_path}/{factory}")), user_code, [ROW])


def test_methods_that_would_never_be_called_are_warned_of(place, caplog):
    class Shop:
        def reset(self):
            pass

        def close(self):
            """Ends the connection."""

        def release(self, item: str):
            """Puts an item back.

            Args:
                item: Its name.
            """

    place(Bank, limits={"max_assistant_turns": 2})
    assert not caplog.messages
    place(Shop, limits={"max_assistant_turns": 1})
    closing, acting = caplog.messages
    assert "The method close of the environment Shop is a tool" in closing and "cannot act on its" in acting

"""Agent loops, tools and parsers that were written for verl, run as an agent process runs them."""

import asyncio
import dataclasses
import json

import numpy as np
import pytest

from configs.errors import LockstepError
from configs.schema import ActorRolloutRefConfig, AgentConfig, Config, MultiTurnConfig, RolloutConfig
from configs.user_code import UserCode, code_in_use
from rollout.agents.episode import Episode
from rollout.agents.generation import GenerationPlan, Generator
from rollout.agents.session import run_session
from rollout.prompts import PromptFormat, PromptRenderer
from rollout.tools.toolbox import Toolbox
from rollout.trajectory import SessionId
from tests.support.agents import ROW, Puppet, byte_tokenizer, pieces
from tests.support.vision import noise, picture_tokens, row_with
from trainer.preflight.agents import load_catalog
from trainer.verl_adapter.agents.output import AgentLoopOutput
from trainer.verl_adapter.tools.base import AgentData, BaseTool, call_once
from trainer.verl_adapter.tools.parsers import ToolParser
from trainer.verl_adapter.tools.schemas import OpenAIFunctionToolSchema
from workers.decoding.requests import Sampling
from workers.tokens.columns import KEPT_SETS, Columns, TokenSets
from workers.tokens.routes import ROUTES

USERS_FILE = '''
import asyncio, json
from uuid import uuid4
from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput, register
from verl.experimental.agent_loop.single_turn_agent_loop import SingleTurnAgentLoop
from verl.experimental.agent_loop.tool_agent_loop import AgentData, AgentState, ToolAgentLoop
from verl.experimental.agent_loop.tool_parser import FunctionCall, ToolParser
from verl.tools.base_tool import BaseTool, OpenAIFunctionToolSchema, ToolResponse
from verl.tools.function_tool import function_tool
from verl.tools.utils.tool_registry import initialize_tools_from_config
from verl.utils.profiler import simple_timer
from verl.utils.rollout_trace import rollout_trace_op

MORE = {"role": "user", "content": "more"}

class Echo(BaseTool):
    def __init__(self, config, tool_schema):
        super().__init__(config, tool_schema)
        self.open = {}

    def get_openai_tool_schema(self):
        parameters = {"type": "object", "properties": {"text": {"type": "str"}}, "required": ["text"]}
        function = {"name": "echo", "description": "Repeats.", "parameters": parameters}
        return OpenAIFunctionToolSchema(type="function", function=function)

    async def create(self, instance_id=None, **kwargs):
        self.open[instance_id := uuid4().hex] = kwargs["create_kwargs"].get("mark", "")
        return instance_id, ToolResponse()

    @rollout_trace_op
    async def execute(self, instance_id, parameters, agent_data, **kwargs):
        agent_data.extra_fields.setdefault("seen", []).append([len(self.open), len(agent_data.messages)])
        if parameters["text"] == "draw":
            return ToolResponse(image=["no such file"]), 0.0, {}
        if parameters["text"] == "turn":
            return ToolResponse(text="turned", image=[agent_data.image_data[-1].rotate(90, expand=True)]), 0.0, {}
        if parameters["text"] == "film":
            return ToolResponse(video=["a film"]), 0.0, {}
        return ToolResponse(text=f"{self.config['lead']}{parameters['text']}{self.open[instance_id]}"), 0.25, {}

    async def release(self, instance_id, **kwargs):
        del self.open[instance_id]

@function_tool("twice")
async def double(number: int):
    """Doubles.

    Args:
        number: Any.
    """
    return ToolResponse(text=str(2 * number)), 0.5

@ToolParser.register("shout")
class Shout(ToolParser):
    async def extract_tool_calls(self, responses_ids, tools=None):
        text = await asyncio.get_running_loop().run_in_executor(None, self.tokenizer.decode, responses_ids[:-1])
        return text, [FunctionCall(name="echo", arguments=json.dumps({"text": text[1:]}))] * text.startswith("!")

@register("two_turns")
class TwoTurns(AgentLoopBase):
    def __init__(self, trainer_config, server_manager, tokenizer, processor, env=None, **kwargs):
        super().__init__(trainer_config, server_manager, tokenizer, processor, **kwargs)
        self.env = env

    async def run(self, sampling_params, **kwargs):
        assert await self.process_vision_info(kwargs["raw_prompt"]) == {}
        prompt, metrics = await self.apply_chat_template(kwargs["raw_prompt"]), {}
        with simple_timer("generate_sequences", metrics):
            first = await self.server_manager.generate("id", prompt_ids=prompt, sampling_params=sampling_params)
        between = await self.apply_chat_template([MORE], remove_system_prompt=True)
        ids = first.token_ids + between
        second = await self.server_manager.generate(
            request_id="id", prompt_ids=prompt + ids, sampling_params={**sampling_params, "max_new_tokens": 3}
        )
        rollout = self.config.actor_rollout_ref.rollout
        seen = {name: kwargs[name] for name in ("index", "uid", "session_id", "global_steps", "reward_model", "level")}
        seen |= {"env": self.env and self.env.size, "own": rollout.custom.get("word"), "mode": rollout.mode}
        return AgentLoopOutput(
            prompt_ids=prompt,
            response_ids=ids + second.token_ids,
            response_mask=[1] * len(first.token_ids) + [0] * len(between) + [1] * len(second.token_ids),
            num_turns=5,
            metrics=metrics,
            extra_fields=seen,
        )

@register("each_turn")
class EachTurn(AgentLoopBase):
    async def run(self, sampling_params, raw_prompt, turns, **kwargs):
        ids, mask, log_probs, outputs = await self.ct_build_initial_tokens(raw_prompt), [], [], []
        start = len(ids)
        for turn in range(turns):
            reply = await self.server_manager.generate("id", prompt_ids=ids, sampling_params=sampling_params)
            merged, mask, log_probs = await self.ct_merge_assistant_token(
                ids, reply.token_ids, mask, log_probs, reply.log_probs
            )
            ids = merged.token_ids
            outputs.append(AgentLoopOutput(
                prompt_ids=ids[:start], response_ids=ids[start:], response_mask=mask, response_logprobs=log_probs,
                metrics={}, reward_score=turn,
            ))
            merged, mask, log_probs = await self.ct_merge_non_assistant_msg(
                raw_prompt, [*raw_prompt, MORE], ids, mask, log_probs
            )
            ids = merged.token_ids
        return outputs

@register("trimmed")
class Trimmed(AgentLoopBase):
    async def run(self, sampling_params, raw_prompt, **kwargs):
        ids = await self.apply_chat_template(raw_prompt)
        sampled = (await self.server_manager.generate("id", prompt_ids=ids, sampling_params=sampling_params)).token_ids
        return AgentLoopOutput(
            prompt_ids=ids + sampled[:1], response_ids=[*sampled[1:3], 7], response_mask=[1, 1, 0], metrics={}
        )

@register("changed")
class Changed(SingleTurnAgentLoop):
    async def run(self, sampling_params, change, aside=False, **kwargs):
        output = await super().run(sampling_params | change, **kwargs)
        return await super().run(sampling_params, **kwargs) if aside else output

@register("counting")
class Counting(ToolAgentLoop):
    async def _handle_processing_tools_state(self, agent_data: AgentData) -> AgentState:
        listed = initialize_tools_from_config(self.rollout_config.multi_turn.tool_config_path)
        agent_data.extra_fields["listed"] = [tool.name for tool in listed]
        return await super()._handle_processing_tools_state(agent_data)

class Stale(Echo):
    async def create(self, instance_id=None, **kwargs):
        return "id" if self.config["bare"] == "id" else ("id", ToolResponse())

    async def execute(self, instance_id, parameters, **kwargs):
        return "text", 0.0, {}

    async def release(self, instance_id, **kwargs):
        pass

class Unfinished(AgentLoopBase):
    pass
'''
TOOLS = [
    {"class_name": "verl_user.Echo", "config": {"type": "native", "lead": "> "}},
    {"class_name": "verl.tools.gsm8k_tool.Gsm8kTool", "config": {"type": "native"}},
]
TOOLS_KWARGS = {"echo": {"create_kwargs": {"mark": "?"}}, "calc_gsm8k_reward": {"create_kwargs": {"ground_truth": "7"}}}
TO_USER = "<|im_start|>user\nmore<|im_end|>\n<|im_start|>assistant\n"


class Narrowed(Puppet):
    async def generate(self, request):
        generation = await super().generate(request)
        if request.sampling.records_routes:  # Each token's is its id.
            read = np.array([*request.prompt_ids, *generation.token_ids[:-1]])
            return dataclasses.replace(generation, columns=Columns({ROUTES: read[request.routes_from :]}))
        if not request.sampling.records_sets:
            return generation
        sets = TokenSets.of([[token] for token in generation.token_ids])
        return dataclasses.replace(generation, columns=Columns({KEPT_SETS: sets}))


class Run:
    def __init__(self, folder, pictures=None, row=ROW):
        self.folder, self.pictures, self.row = folder, pictures, row
        self.tokenizer = pictures.tokenizer if pictures else byte_tokenizer()

    def __call__(self, agent, *replies, entries=(), columns=None, plan=None, limits=None, agent_keys=None, **keys):
        (self.folder / "agents.yaml").write_text(json.dumps(list(entries)))
        files = {"tool_config_path": str(self.folder / "tools.yaml"), "function_tool_path": (self.file,)}
        rollout = RolloutConfig(
            agent=AgentConfig(agent_loop_config_path=str(self.folder / "agents.yaml"), **agent_keys or {}),
            multi_turn=MultiTurnConfig(**files, **limits or {}),
            **keys,
        )
        extra_info = {"index": 4, "tools_kwargs": TOOLS_KWARGS}
        row = dataclasses.replace(
            self.row, agent_name=agent, extra_info=extra_info, columns={"level": 2, **(columns or {})}
        )
        catalog, size, session = load_catalog(rollout, code_in_use(), [row]), len(self.tokenizer), SessionId("uid", 1)
        sampling = Sampling(stop_ids=(self.tokenizer.eos_token_id,), records_sets=rollout.replay_top_p)
        plan = dataclasses.replace(GenerationPlan(1, sampling, 2000, 6000, 0, False, size, step=9), **plan or {})
        self.engine = Narrowed(self.tokenizer, *replies)
        prompt_format = PromptFormat(4000, "error", {}, size, "the limit", self.pictures)
        episode = Episode(
            row,
            session,
            Toolbox(catalog.tools, row, rollout.multi_turn, {}, None, prompt_format),
            rollout.multi_turn,
            PromptRenderer(self.tokenizer, prompt_format),
            Generator(
                self.engine, self.tokenizer, plan, session, 0, True, rollout.agent.max_turn_tokens, prompt_format
            ),
            None,
            Config(actor_rollout_ref=ActorRolloutRefConfig(rollout=rollout)),
        )
        return asyncio.run(run_session(catalog.agents[agent], episode, 60))

    @property
    def file(self):
        return str(self.folder / "verl_user.py")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    run = Run(tmp_path_factory.mktemp("verl_user"))
    (run.folder / "verl_user.py").write_text(USERS_FILE)
    (run.folder / "tools.yaml").write_text(json.dumps({"tools": TOOLS}))
    with UserCode.given().in_use():
        yield run


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def answers(session):
    between = "".join(pieces(session.final)[1::2])
    return [part.partition("\n</tool_response>")[0] for part in between.split("<tool_response>\n")[1:]]


def test_a_loop_gets_its_entry_config_and_row_and_may_record_no_log_probs(run):
    entry = {"name": "two_turns", "_target_": "verl_user.TwoTurns", "env": {"size": 3}}
    session = run("two_turns", "one", "second", entries=[entry], custom={"word": "hi"})
    assert pieces(session.final) == ["one<|im_end|>", TO_USER, "sec"]
    assert (session.final.rollout_log_probs, session.score, session.num_turns) == (None, None, 5)
    expected = {"index": 4, "uid": "uid", "session_id": 1, "global_steps": 9, "level": 2, "env": 3, "own": "hi"}
    assert (expected | {"reward_model": {"ground_truth": "7"}, "rollout_turns": 2}).items() <= session.metadata.items()


def test_a_list_gives_several_outputs_and_the_last_ones_score(run):
    session = run("each_turn", "a", "b", columns={"turns": 2})
    assert [pieces(each) for each in session.trajectories] == [
        ["a<|im_end|>"],
        ["a<|im_end|>", "\n" + TO_USER, "b<|im_end|>"],
    ]
    assert session.score == 1 and list(session.final.rollout_log_probs) == [-each for each in session.final.loss_mask]
    assert run("each_turn", columns={"turns": 0}).discarded


def test_a_loop_that_outgrows_the_context_ends_with_its_dialogue_so_far(run):
    start = len(run("each_turn", "a", columns={"turns": 1}).final.prompt_ids)
    session = run("each_turn", *"abc", columns={"turns": 3}, plan={"context_length": start + 35})
    assert (session.stop_reason, len(session.trajectories)) == ("context_exhausted", 1)
    assert pieces(session.final) == ["a<|im_end|>", "\n" + TO_USER, "b<|im_end|>"]


@pytest.mark.parametrize("loop", ["two_turns", "trimmed"])
def test_top_p_sets_are_found_for_the_tokens_that_a_loop_returns(loop, run):
    final = run(loop, "first", "two", replay_top_p=True).final
    expected = [
        [token] if trained else None for token, trained in zip(final.response_ids, final.loss_mask, strict=True)
    ]
    assert [None if each is None else list(each) for each in final.top_p_sets] == expected


def test_each_output_of_a_loop_has_its_routes_once(run):
    plan = {"sampling": Sampling(stop_ids=(run.tokenizer.eos_token_id,), records_routes=True)}
    for output in run("each_turn", "a", "b", "c", columns={"turns": 3}, plan=plan).trajectories:
        assert output.columns()[ROUTES].tolist()[:-1] == output.ids[:-1]
        assert sum(len(reading.entries) for reading in output.readings) <= len(output.ids)


def test_changed_sampling_parameters_reach_the_engine(run):
    change = {"top_k": 5, "top_p": 0.5, "stop": ["b"], "stop_token_ids": [3], "n": 1, "skip_special_tokens": False}
    assert pieces(run("changed", "abc", columns={"change": change}).final) == ["ab"]
    assert run.engine.requests[0].sampling == Sampling(1.0, 5, 0.5, stop_ids=(run.tokenizer.eos_token_id, 3))


def test_another_temperature_acts_where_nothing_is_trained_on_it(run):
    greedy = {"change": {"temperature": 0}}
    assert run("changed", "a", columns=greedy, plan={"validating": True}).answer == "a"
    assert run("changed", "a", "b", columns=greedy | {"aside": True}).answer == "b"
    assert [request.sampling.temperature for request in run.engine.requests] == [0, 1]


@pytest.mark.parametrize(
    ("change", "keys", "message"),
    [
        ({"temperature": 0.5}, {}, "temperature=0.5, but the update assumes actor_rollout_ref.rollout.temperature=1"),
        ({"top_p": 0.5}, {"replay_top_p": True}, "top_p=0.5, but the update assumes"),
        ({"presence_penalty": 1}, {}, "presence_penalty=1, which is not built"),
        ({"top_p": 0}, {}, "must be above 0"),
    ],
)
def test_sampling_that_the_update_cannot_follow_fails_the_session(change, keys, message, run):
    assert message in run("changed", "a", columns={"change": change}, **keys).error


@pytest.mark.parametrize("agent", ["tool_agent", "counting"])
def test_tools_are_created_and_released_for_each_call_in_either_loop(agent, run):
    calls = [call("echo", text=1), call("echo"), call("twice", number=4), call("calc_gsm8k_reward", answer=7)]
    session = run(agent, *calls, call("calc_gsm8k_reward", answer="8"), "done")
    assert answers(session) == [
        "> 1?",
        "Error: KeyError: 'text'",
        "8",
        "Current parsed answer='7' reward=1.0",
        "Current parsed answer='8' reward=0.0",
    ]
    assert session.metadata["tool_rewards"] == [0.25, 0, 0.5, 0, -0.05]
    assert (session.metadata["seen"], session.num_turns) == ([[1, 2], [1, 4]], 12)
    assert agent == "tool_agent" or session.metadata["listed"] == ["echo", "calc_gsm8k_reward"]


def test_verls_tool_loop_can_take_the_place_of_ours_and_gives_the_same_tokens(run):
    entry = {"name": "tool_agent", "_target_": "verl.experimental.agent_loop.tool_agent_loop.ToolAgentLoop"}
    replies, limits = [call("echo", text="x" * 99)] * 3, {"max_assistant_turns": 2, "max_tool_response_length": 20}
    ours, theirs = (run("tool_agent", *replies, entries=each, limits=limits) for each in ([], [entry]))
    assert "dialogue_turns" in theirs.metadata and "(truncated)" in theirs.answer
    assert (theirs.final.ids, theirs.final.rollout_log_probs) == (ours.final.ids, ours.final.rollout_log_probs)


def test_verls_tool_loop_cuts_a_result_to_the_room_as_ours_does(run):
    entry = {"name": "tool_agent", "_target_": "verl.experimental.agent_loop.tool_agent_loop.ToolAgentLoop"}
    replies, plan = [call("echo", text="x" * 400), "done"], {"response_length": 800}
    ours, theirs = (run("tool_agent", *replies, entries=each, plan=plan) for each in ([], [entry]))
    assert theirs.final.ids == ours.final.ids and theirs.tool_use == ours.tool_use
    assert (theirs.tool_use["echo"].cuts, theirs.last_reply) == (1, "done")


def test_verls_tool_loop_goes_on_after_a_cut_turn_and_has_the_same_messages_as_ours(run):
    entry = {"name": "tool_agent", "_target_": "verl.experimental.agent_loop.tool_agent_loop.ToolAgentLoop"}
    replies = [call("echo", text="cut") + "x" * 99, call("echo", text="whole"), "done"]
    keys = {"max_turn_tokens": 90}
    ours, theirs = (run("tool_agent", *replies, entries=each, agent_keys=keys) for each in ([], [entry]))
    assert (theirs.final.ids, theirs.messages) == (ours.final.ids, ours.messages)
    assert (theirs.cut_turns, [each.name for each in theirs.tool_calls], len(theirs.messages)) == (1, ["echo"], 5)


def test_a_call_that_verls_loop_passes_over_is_counted_and_is_no_answer(run):
    session = run("counting", call("twice", number=1), "<tool_call>{oops")
    assert (session.stop_reason, session.metadata["reward_extra_info"]) == ("format_error", {"malformed_calls": 1})


def test_a_loops_tool_rewards_can_be_added_to_the_score_but_not_placed(run):
    added, placed = (
        run("counting", *[call("twice", number=1)] * 2, "done", agent_keys={"turn_rewards": use})
        for use in ("score", "token")
    )
    assert sum(added.final.turn_rewards.values()) == 1.0 and "Set it to score" in placed.error


@pytest.mark.parametrize("agent", ["tool_agent", "counting"])
def test_a_registered_parser_is_a_format_and_a_video_fails_the_session(agent, run):
    assert answers(run(agent, "!hey", "done", limits={"format": "shout"})) == ["> hey?"]
    assert "of echo has video, but Lockstep trains on" in run(agent, "!film", limits={"format": "shout"}).error


@pytest.mark.parametrize("agent", ["tool_agent", "counting"])
def test_a_tool_reads_and_returns_images_and_a_bad_one_fails_only_its_call(agent, run):
    seeing = Run(run.folder, picture_tokens(), row_with(noise(1)))
    session = seeing(agent, "!turn", "!draw", "!turn", "done", limits={"format": "shout"})
    expected = [noise(1).rotate(angle, expand=True) for angle in (0, 90, 180)]
    assert [ref.picture.open().tobytes() for ref in session.final.media] == [each.tobytes() for each in expected]
    assert session.final.media[0].picture == seeing.row.pictures[0]
    assert seeing.engine.requests[-1].media == session.final.media
    assert [record.failed for record in session.tool_calls] == [False, True, False]


def test_a_loop_without_run_is_refused_at_the_start(run):
    with pytest.raises(LockstepError, match=r"agents\.yaml, agent 1: Unfinished needs `async def run"):
        run("mine", entries=[{"name": "mine", "_target_": "verl_user.Unfinished"}])


def test_a_schema_keeps_what_it_was_given():
    parameters = {"type": "object", "properties": {"ids": {"type": "array", "items": {"type": "integer"}}}}
    given = {"type": "function", "function": {"name": "f", "description": "d", "parameters": parameters}}
    schema = OpenAIFunctionToolSchema.model_validate(given)
    assert json.dumps(schema.model_dump(exclude_unset=True, exclude_none=True)) == json.dumps(given)
    assert schema.function.parameters.properties["ids"].enum is None and not schema.model_dump()["function"]["strict"]
    assert schema.model_copy(deep=True) == OpenAIFunctionToolSchema.model_validate_json(schema.model_dump_json())
    with pytest.raises(ValueError, match=r"function.name\s+Field required"):
        OpenAIFunctionToolSchema(type="function", function={})


def test_an_output_converts_and_copies_its_lists():
    mask = [True, False]
    ids = np.array([4, 5])
    output = AgentLoopOutput(prompt_ids=(1,), response_ids=ids, response_mask=mask, metrics={"tool_calls": 2})
    mask.append(True)
    assert json.dumps([output.prompt_ids, output.response_ids, output.response_mask]) == "[[1], [4, 5], [1, 0]]"
    assert output.metrics.tool_calls == 2.0


def test_a_schema_that_does_not_fit_is_refused_by_its_key():
    with pytest.raises(LockstepError, match=r"^here: tool_schema.function.name does not fit .* Field required.$"):
        BaseTool.as_tool({}, {"type": "function", "function": {}}, "here")


@pytest.mark.parametrize(("bare", "message"), [("id", "return an id and a"), ("text", "a ToolResponse, not a str")])
def test_a_tool_for_an_older_verl_is_told_what_to_return(bare, message, run):
    tool = code_in_use().import_module(run.file, "key").Stale({"bare": bare}, None)
    with pytest.raises(LockstepError, match=message):
        asyncio.run(call_once(tool, {}, {}, AgentData([])))


def test_a_parser_for_an_older_verl_is_told_what_to_take():
    class Stale(ToolParser):
        async def extract_tool_calls(self, responses_ids): ...

    with pytest.raises(LockstepError, match=r"Stale needs .*responses_ids, tools=None"):
        ToolParser.register("stale")(Stale)

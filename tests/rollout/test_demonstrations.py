"""A written dialogue has the tokens of a rollout in which the model says the same, in real models' chat templates."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollout.agents.demonstrations import Demonstrator
from rollout.agents.turns import TemplateError
from rollout.messages import for_template
from rollout.prompts import PromptFormat, PromptRenderer
from rollout.tools import formats
from tests.support.agents import CHATML, ROW, byte_tokenizer, pieces, play

TOOL = {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": TOOL}]
CALLING = {"role": "assistant", "tool_calls": [{"id": "call00000", "function": {"name": "add", "arguments": {"a": 1}}}]}
ANSWER = {"role": "tool", "content": "42", "tool_call_id": "call00000"}
WHY = {"role": "user", "content": "why?"}
LLAMA = ["<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"]
HARMONY = ["<|return|>", "<|call|>", "<|end|>", "<|start|>", "<|message|>", "<|channel|>"]
GLM = ["<|endoftext|>", "<|user|>", "<|observation|>", "<|assistant|>"]
THOUGHT = "<think>\nhmm\n</think>\n\n"


def reply(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def demonstrated(tokenizer, turns, stops=None, call_format="hermes", **template_kwargs):
    renderer = PromptRenderer(tokenizer, PromptFormat(6000, "error", template_kwargs, len(tokenizer), "key"))
    stop_ids = tokenizer.convert_tokens_to_ids(stops or [tokenizer.eos_token])
    demonstrator = Demonstrator(renderer, stop_ids, TOOLS, call_format, 6000)
    return demonstrator.trajectory(renderer.whole_ids(ROW, TOOLS), for_template(turns))


def rolled_out(tokenizer, words, *added):
    async def agent(episode):
        chat = episode.conversation(tools=TOOLS)
        for messages in [(), *([each] for each in added)]:
            await chat.reply(*messages)

    return play(agent, *words, tokenizer=tokenizer).final


def assert_same(one, other):
    assert (one.ids, list(one.loss_mask)) == (other.ids, list(other.loss_mask))
    assert len(one.prompt_ids) == len(other.prompt_ids)


HERMES = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
XML = "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>"
EMPTY = "<think>\n\n</think>\n\n"


@pytest.mark.parametrize(
    ("template", "specials", "words"),
    [
        ("qwen2_5", CHATML, [HERMES, "42", "so"]),
        ("qwen3", CHATML, [EMPTY + HERMES, f"{EMPTY}42", f"{EMPTY}so"]),
        ("qwen3_coder", CHATML, [XML, "42", "so"]),
        ("qwen3_5_think", CHATML, [f"\n</think>\n\n{XML}", "\n</think>\n\n42", "\n</think>\n\nso"]),
        ("smollm2", CHATML, [HERMES.replace("\n", ""), "42", "so"]),  # It writes no calls.
        ("llama3_1", LLAMA, ['{"name": "add", "parameters": {"a": 1}}', "42", "so"]),
    ],
)
def test_a_dialogue_with_a_tool_has_the_tokens_of_its_rollout(template, specials, words):
    tokenizer = byte_tokenizer(template, specials)
    written = demonstrated(tokenizer, [CALLING, ANSWER, reply("42"), WHY, reply("so"), WHY])
    assert_same(written, rolled_out(tokenizer, words, {**ANSWER, "name": "add"}, WHY))


@pytest.mark.parametrize(
    ("template", "first", "sampled"),
    [
        ("qwen3", reply(f"{THOUGHT}yes"), f"{THOUGHT}yes"),
        ("qwen3", reply("yes", reasoning_content="hmm"), f"{THOUGHT}yes"),
        (
            "qwen3_5_think",
            reply("yes", reasoning_content="hmm"),
            "hmm\n</think>\n\nyes",
        ),  # Its prompt opens the thought.
    ],
)
def test_reasoning_that_the_template_drops_from_earlier_turns_stays(template, first, sampled):
    tokenizer, turns = byte_tokenizer(template), [first, WHY, first]
    assert tokenizer.apply_chat_template([*ROW.messages, *turns], tokenize=False).count("hmm") == 1
    assert_same(demonstrated(tokenizer, turns), rolled_out(tokenizer, [sampled, sampled], WHY))


def test_reasoning_that_the_template_always_drops_stays_or_is_refused():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = (
        "{% for each in messages %}<|im_start|>{{ each.role }}\n{{ each.content.split('</think>')[-1] }}<|im_end|>"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
    )
    assert_same(demonstrated(tokenizer, [reply(f"{THOUGHT}yes")]), rolled_out(tokenizer, ["hmm\n</think>\n\nyes"]))
    with pytest.raises(TemplateError, match="leaves out a reply's reasoning_content"):
        demonstrated(tokenizer, [reply("yes", reasoning_content="hmm")])


def test_without_thinking_the_empty_thought_is_of_the_prompt():
    tokenizer = byte_tokenizer("qwen3")
    written = demonstrated(tokenizer, [reply("yes"), WHY, reply("so")], enable_thinking=False)
    first, between, last = pieces(written, tokenizer)
    assert (first, last) == ("yes<|im_end|>", "so<|im_end|>")
    assert between.endswith(EMPTY) and tokenizer.decode(written.prompt_ids).endswith(EMPTY)


@pytest.mark.parametrize(
    ("template", "specials", "stops", "parse", "ends"),
    [
        ("gptoss", HARMONY, HARMONY[:2], formats.gpt_oss, ["<|call|>", "<|return|>"]),
        ("glm4moe", GLM, GLM[:3], formats.glm, ["<|observation|>", "<|user|>"]),
        ("qwen2_5_base", CHATML[::-1], ["<|endoftext|>"], formats.hermes, ["<|endoftext|>"] * 2),
    ],
)
def test_a_reply_ends_in_the_token_at_which_its_model_stops(template, specials, stops, parse, ends):
    tokenizer = byte_tokenizer(template, specials)
    call, between, last = pieces(demonstrated(tokenizer, [CALLING, ANSWER, reply("done")], stops), tokenizer)
    assert parse(call.removesuffix(ends[0]), TOOLS).calls == [formats.ToolCall("add", {"a": 1})]
    assert call.endswith(ends[0]) and last.endswith(f"done{ends[1]}")
    assert "42" in between and not between.startswith(ends[0])


def test_calls_that_neither_the_template_nor_the_format_can_write_are_refused():
    with pytest.raises(TemplateError, match="writes no tool calls"):
        demonstrated(byte_tokenizer("smollm2"), [CALLING], call_format="glm")


texts = st.lists(st.sampled_from(["a", " ", "\n", "é", "<|im_end|>", "<|im_start|>", "{", "<"]), max_size=5).map(
    "".join
)


@given(st.lists(st.tuples(texts, st.sampled_from([0, 1]), texts), min_size=1, max_size=3))
def test_the_loss_covers_each_weighted_reply_and_one_end_whatever_the_text_spells(exchanges):
    tokenizer = byte_tokenizer("smollm2")
    turns = []
    for words, weight, question in exchanges:
        turns += [reply(words, weight=weight), {"role": "user", "content": question}]
    written = demonstrated(tokenizer, turns)
    learnt = [token for token, has_loss in zip(written.response_ids, written.loss_mask, strict=True) if has_loss]
    assert tokenizer.decode(learnt) == "".join(f"{words}<|im_end|>" for words, weight, _ in exchanges if weight)
    assert written.response_ids.count(tokenizer.eos_token_id) == 2 * len(exchanges) - 1

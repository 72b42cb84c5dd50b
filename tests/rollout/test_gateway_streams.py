"""A stream sends a reply while it is sampled, and nothing that a later token takes back."""

import asyncio
import functools
import gc
import itertools
import threading
import weakref

import openai
import pytest
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from rollout.agents.gateway.holding import SettledText, before_any
from rollout.agents.gateway.thoughts import ThoughtSplitter
from rollout.chat_api import before_stop
from rollout.tools.formats import CALL_OPENINGS, ParsedReply, ToolCall
from tests.rollout.test_gateway import CALL, HELLO, TOOLS, through_gateway
from tests.support.agents import Puppet, byte_tokenizer
from tests.support.apis import Chat, Messages, Responses
from workers.decoding.feeds import Cursor, Feeds

slow = pytest.mark.slow
bytewise = functools.cache(byte_tokenizer)


@pytest.mark.parametrize("api", [Chat, *(pytest.param(api, marks=slow) for api in (Responses, Messages))])
def test_the_client_has_the_first_words_before_the_last_are_sampled(api):
    deltas, has_arrived = [], threading.Event()

    class Waiting(Puppet):
        async def stream(self, request, on_tokens):
            generation = await super().stream(request, on_tokens)
            assert await asyncio.to_thread(has_arrived.wait, 30)
            return generation

    def note(delta):
        deltas.append(delta)
        if "".join(deltas).endswith("see."):
            has_arrived.set()

    def agent(episode, _):
        turn = api(episode, True, note).ask()
        assert turn.text == "".join(deltas) == " 5 € <b> Let me see." and len(turn.calls) == 1 and len(deltas) > 5

    through_gateway(agent, replies=[f" 5 € <b> {CALL}"], engine=Waiting)


@slow
@pytest.mark.parametrize("streams", [False, True])
def test_a_stop_string_is_named_and_never_sent_also_across_two_pieces(streams):
    def agent(episode, _):
        turn = Messages(episode, streams).ask(stop_sequences=["never", "STOP"])
        assert (turn.text, turn.ending) == ("STO" * 20 + "ab", "stop_sequence STOP")

    through_gateway(agent, replies=["STO" * 20 + "abSTOP and more"])


@slow
def test_a_format_of_the_users_own_holds_the_whole_reply_back(user_code):
    user_code.register_format("hermes", lambda text, tools: ParsedReply("", [ToolCall("add", {"a": text})]))

    def agent(episode, _):
        turn = Chat(episode, streams=True).ask()
        assert turn.text == "" and turn.calls[0][2] == {"a": "all of it"}

    through_gateway(agent, replies=["all of it"])


@slow
def test_a_stream_that_the_engine_contradicts_ends_with_an_error():
    class Restarted(Puppet):
        async def stream(self, request, on_tokens):
            await super().stream(request, on_tokens)
            return await self.generate(request)

    def agent(episode, client):
        with pytest.raises(openai.APIError, match="differs from what was sent"):
            list(client.chat.completions.create(model="m", messages=HELLO, stream=True))

    through_gateway(agent, replies=["first", "second"], engine=Restarted)


@slow
def test_a_stream_that_holds_its_text_back_still_sends_filler(monkeypatch):
    class Steady(Puppet):
        async def stream(self, request, on_tokens):
            generation = await self.generate(request)
            for token in generation.token_ids:
                on_tokens([token])
                await asyncio.sleep(0.05)
            return generation

    def agent(episode, _):
        assert Chat(episode, streams=True).ask(timeout=openai.Timeout(60, read=1.5)).calls

    monkeypatch.setattr("rollout.agents.gateway.sending.KEEP_ALIVE_SECONDS", 0.2)
    through_gateway(agent, replies=[CALL], engine=Steady)


def test_a_feed_waits_for_its_request_and_is_forgotten_with_it():
    feeds = Feeds()
    first = feeds.after(Cursor("a", 0))
    gc.collect(0)
    feed, tokens = feeds.named("a"), [5, 6]
    feed.publish(tokens)
    second = feeds.after(Cursor("a", 2))
    assert first.result(0) == [5, 6] and not second.done()
    second.cancel()
    tokens.append(7)
    feed.publish(tokens)
    assert feeds.after(Cursor("a", 2)).result(0) == [7]
    held = weakref.ref(feed)
    del feed, first, second
    assert held() is None


@functools.cache
def with_byte_fallback(cleans_up):
    """As SentencePiece: a word's token holds the space before it, and rare characters are spelt in byte tokens."""
    pieces = ["<unk>", "▁", "▁a", "b", ".", "▁.", "'", "▁n", "t", "s", *(f"<0x{byte:02X}>" for byte in "\né€".encode())]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", bos_token="<s>")
    tokenizer.clean_up_tokenization_spaces = cleans_up
    tokenizer.clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output = cleans_up
    return tokenizer


def settled_texts(settled, ids, step):
    texts = [settled.after(ids[start : start + step]) for start in range(0, len(ids), step)]
    assert all(map(str.startswith, texts[1:], texts))
    return texts or [""]


@settings(max_examples=300)
@given(st.booleans(), st.lists(st.integers(0, 18), max_size=14), st.integers(1, 3))
@example(True, [3, 1, 4], 1)  # "b ."
@example(True, [3, 7, 6, 8], 1)  # "b n't"
def test_what_is_settled_starts_the_decoded_text_however_it_goes_on(cleans_up, ids, step):
    tokenizer = with_byte_fallback(cleans_up)
    ids = [*ids, *[tokenizer.convert_tokens_to_ids("b")] * 3]
    texts = settled_texts(SettledText(tokenizer, (), (), ()), ids, step)
    assert texts[-1] == tokenizer.decode(ids, skip_special_tokens=True)


FRAGMENTS = [
    *("a", "b", " ", "\n", "é", "😀", "<", "<tool", "<|im_start|>", "<think>", "</think>", "</thi"),
    *("<tool_call>", "</tool_call>", "<function=add>", '<tool_call>{"name": "add"}</tool_call>'),
    *("<function=add></function>", "<seed:tool_call><function=add></function></seed:tool_call>"),
    "<tool_call>add</tool_call>",
]
replies = st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join)
stops = st.lists(st.sampled_from(["ab", "aab", "b a", "\n\n", "é😀", "a<|im_start|>", "_start"]), max_size=2)


@settings(max_examples=300)
@given(replies, stops, st.sampled_from([(None, ()), *CALL_OPENINGS]), st.integers(1, 5))
def test_what_is_settled_is_no_stop_string_no_call_and_no_half_character(reply, stop, call_format, step):
    tokenizer, (parse, openings) = bytewise(), call_format
    ids = tokenizer.encode(reply)
    sent = settled_texts(SettledText(tokenizer, (), stop, openings), ids, step)[-1]
    ends = (end for end in range(len(ids)) if any(each in tokenizer.decode(ids[:end]) for each in stop))
    kept = ids[: next(ends, len(ids))]
    assert before_stop(tokenizer.decode(kept, skip_special_tokens=True), stop).startswith(sent)
    if parse:
        assert parse(before_stop(tokenizer.decode(kept), stop), TOOLS).content.rstrip().startswith(sent)
    if "<" not in reply and not stop:
        assert sent == (reply.rstrip() if parse else reply)


@given(st.text("ab", max_size=8), st.lists(st.text("ab", min_size=1, max_size=4), max_size=2))
def test_only_what_is_or_may_become_a_marker_is_held(text, markers):
    starts = [at for at in range(len(text)) for each in markers if each.startswith(text[at : at + len(each)])]
    assert before_any(text, markers) == text[: min(starts, default=len(text))]


@settings(max_examples=200)
@given(st.lists(st.sampled_from(["a", " ", "\n", "<", "<think>", "</think>", "</thi"])).map("".join), st.booleans())
def test_the_start_of_a_reply_splits_into_the_starts_of_its_thought_and_its_text(reply, is_opened):
    splitter = ThoughtSplitter(bytewise(), bytewise().encode("assistant\n" + "<think>\n" * is_opened))
    words = [splitter.split(reply[:end], is_whole=False) for end in range(len(reply) + 1)]
    words.append(splitter.split(reply, is_whole=True))
    for earlier, later in itertools.pairwise(words):
        assert all(map(str.startswith, later, earlier))
        assert not earlier.text or earlier.thought == later.thought
    assert "".join(words[-1]).count("a") == reply.count("a")

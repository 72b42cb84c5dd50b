"""Work is counted in what the tokenizer is given, not in seconds."""

import dataclasses
import json
from itertools import accumulate

import numpy as np
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from configs.errors import LockstepError
from rollout.agents import OutOfRoom
from rollout.prompts import PromptFormat, PromptRenderer
from tests.rollout.test_gateway import HELLO, ask, through_gateway
from tests.support.agents import ROW, byte_tokenizer, play
from tests.support.models import tiny_tokenizer
from tests.support.sessions import scored
from trainer.data.rows import fit_to_length
from trainer.tracking.dumps import Dumper


@pytest.fixture
def tokenized(monkeypatch):
    """The characters of each call."""
    kind, sizes = type(tiny_tokenizer()), []
    original = kind._encode_plus

    def counted(self, text, *args, **options):
        sizes.append(len(text) if isinstance(text, str) else sum(map(len, text)))
        return original(self, text, *args, **options)

    monkeypatch.setattr(kind, "_encode_plus", counted)
    return sizes


def renderer_with(truncation):
    tokenizer = byte_tokenizer()
    return PromptRenderer(tokenizer, PromptFormat(200, truncation, {}, len(tokenizer), "the limit"))


def row_of(text):
    return dataclasses.replace(ROW, messages=[{"role": "user", "content": text}])


def test_a_huge_prompt_is_refused_or_dropped_without_being_tokenized(tokenized):
    rows, renderer = [row_of("word " * 3_000_000), ROW], renderer_with("error")
    with pytest.raises(LockstepError, match=r"the row: the prompt has more than \d+ tokens, and the limit is 200"):
        fit_to_length(rows, renderer, lambda row: (), False, "data.train_files")
    assert fit_to_length(rows, renderer, lambda row: (), True, "data.train_files").rows == [ROW]
    assert 0 < sum(tokenized) < 1_500_000


def test_a_huge_prompt_is_truncated_to_the_same_ids():
    row = row_of(" ".join(map(str, range(50_000))))
    whole = renderer_with("error").whole_ids(row)
    assert renderer_with("middle").ids(row) == whole[:100] + whole[-100:]


def test_the_gateway_refuses_a_huge_message_without_tokenizing_it(tokenized):
    def agent(episode, client):
        huge = {"role": "user", "content": "word " * 2_000_000}
        reply = ask(client, HELLO).choices[0].message
        for messages in ([huge], [*HELLO, reply, huge]):
            with pytest.raises(openai.BadRequestError, match="context_length_exceeded"):
                ask(client, messages)

    assert len(through_gateway(agent, replies=["hi"]).trajectories) == 1
    assert 0 < sum(tokenized) < 1_500_000


def test_an_agents_huge_message_has_no_room_and_is_not_tokenized(tokenized):
    async def agent(episode):
        huge = {"role": "user", "content": "word " * 2_000_000}
        begun = episode.conversation()
        await begun.reply()
        reasons = []
        for chat, added in [(begun, [huge]), (episode.conversation(), [huge]), (episode.conversation([huge]), [])]:
            with pytest.raises(OutOfRoom) as full:
                await chat.reply(*added)
            reasons.append(full.value.stop_reason)
        return {"metadata": {"reasons": reasons}}

    assert play(agent, "hi").metadata["reasons"] == ["budget_exhausted", "context_exhausted", "context_exhausted"]
    assert 0 < sum(tokenized) < 2_000_000


def test_a_dump_decodes_each_token_a_few_times_however_many_turns_there_are(monkeypatch):
    tokenizer, decoded = tiny_tokenizer(), []
    original = type(tokenizer).decode
    monkeypatch.setattr(
        type(tokenizer), "decode", lambda self, ids, **options: decoded.extend(ids) or original(self, ids, **options)
    )
    mask = ([1] * 20 + [0] * 20) * 600
    [line] = Dumper(tokenizer, False).lines(1, [scored("a", 0, 1, [[5] * len(mask)], masks=[mask])])
    assert line["inserted_spans"] == [(start, start + 20) for start in range(20, len(mask), 40)]
    assert len(decoded) < 5 * len(mask)


def test_inserted_spans_are_those_of_the_whole_text():
    tokenizer = byte_tokenizer()

    @given(st.lists(st.sampled_from(["a", " b", "é€😀", "x" * 20]), min_size=2, max_size=30))
    def check(turns):
        runs = [tokenizer.encode(turn + "<|im_end|>") for turn in turns]
        mask = [1 - place % 2 for place, run in enumerate(runs) for _ in run]
        session = scored("a", 0, 1, [np.concatenate(runs).tolist()], masks=[mask])
        [line] = Dumper(tokenizer, False).lines(1, [session])
        ends = list(accumulate(map(len, turns)))
        assert line["inserted_spans"] == list(zip(ends[::2], ends[1::2], strict=False))

    check()


def test_a_dump_grows_with_its_rows_where_each_has_its_own_extras():
    def dump(rows):
        sessions = [scored(f"{row:05}", 0, 1, extras={f"test_{row:05}": 1, "acc": 1}) for row in range(rows)]
        return list(Dumper(tiny_tokenizer(), False).lines(1, sessions))

    lines = dump(1000)
    assert all(line[f"test_{row:05}"] == line["acc"] == 1 for row, line in enumerate(lines))
    assert len(json.dumps(lines)) < 11 * len(json.dumps(dump(100)))

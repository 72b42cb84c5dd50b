"""Images from tools, environments' observations and gateway clients."""

import asyncio
import dataclasses
import json

import openai
import pytest
from PIL import Image

from configs.schema import MultiTurnConfig
from rollout.agents import Trajectory
from rollout.agents.builtin import tool_agent
from rollout.agents.gateway import Gateway
from rollout.tools import ToolResult, function_tool
from rollout.tools.loading import load_tools
from rollout.tools.zoom import Zoom
from tests.support.agents import ROW, Puppet, play, run_agent
from tests.support.vision import data_url, encoded, noise, picture_tokens, row_with

HELLO = {"type": "text", "text": "hello"}


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


@function_tool
def draw(kind: str):
    """Draws.

    Args:
        kind: What.
    """
    return {
        "alone": noise(5),
        "listed": [noise(5), noise(6)],
        "nested": {"text": "a", "image": noise(5)},
        "two": ToolResult("<|image_pad|>", images=[encoded(noise(6)), data_url(encoded(noise(7, (8, 8))))]),
        "broken": ToolResult("", images=[b"no picture"]),
        "huge": Image.new("RGB", (200, 200)),
        "url": ToolResult("", images=["http://127.0.0.1:9/a.png"]),
    }[kind]


@pytest.fixture
def tools(user_code, tmp_path):
    listed = {"tools": [{"class_name": "rollout.tools.zoom.Zoom", "config": {"size": 16}}]}
    return load_tools(MultiTurnConfig(function_tool_path=(__file__,)), user_code, listed, tmp_path / "tools.yaml")


def answers(session):
    return [message["content"] for message in session.messages if message["role"] == "tool"]


def test_a_tools_images_follow_the_rows_at_mask_zero(tools):
    tokens = picture_tokens()
    replies = [call("draw", kind="alone"), call("draw", kind="two"), "done"]
    session = play(tool_agent, *replies, tools=tools, pictures=tokens, row=row_with(noise(1)))
    final = session.final
    assert [ref.picture.open().tobytes() for ref in final.media] == [
        image.tobytes() for image in (noise(1), noise(5), noise(6), noise(7, (8, 8)))
    ]
    is_trained = [0] * len(final.prompt_ids) + list(final.loss_mask)
    places = [place for place, token in enumerate(final.ids) if token == tokens.vision.placeholder]
    assert places == [place for ref in final.media for place in range(ref.start, ref.stop)]
    assert len(places) == 6 + 6 + 6 + 1 and not any(is_trained[place] for place in places)
    assert [part.get("image") for part in answers(session)[1]] == [*(ref.picture.name for ref in final.media[2:]), None]


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("broken", "is no PNG"),
        ("huge", "max_image_pixels"),
        ("url", "no URL is fetched"),
        ("nested", "ToolResult(text"),
        ("listed", "only 1 image(s)"),
        ("two", "only 1 image(s)"),
    ],
)
def test_a_bad_image_is_an_error_for_that_call_alone(kind, cause, tools):
    replies = [call("draw", kind=kind), call("draw", kind="alone"), "done"]
    session = play(tool_agent, *replies, tools=tools, pictures=picture_tokens(limit=1))
    assert session.error is None and cause in answers(session)[0] and len(session.final.media) == 1
    assert [record.failed for record in session.tool_calls] == [True, False]


def test_a_client_can_send_the_rows_messages():
    async def agent(episode):
        async with openai.AsyncOpenAI(base_url=episode.base_url, api_key=episode.api_key) as client:
            await client.chat.completions.create(model="policy", messages=episode.openai_messages)

    async def run():
        gateway, tokens = Gateway(), picture_tokens()
        await gateway.start("127.0.0.1", "127.0.0.1")
        engine = Puppet(tokens.tokenizer, "ok")
        return await run_agent(
            agent, engine, tokens.tokenizer, row=row_with(noise(1)), gateway=gateway, pictures=tokens
        )

    assert [ref.picture.open().tobytes() for ref in asyncio.run(run()).final.media] == [noise(1).tobytes()]


def test_an_image_in_a_run_for_text_names_the_key(tools):
    assert "use_images=true" in play(tool_agent, call("draw", kind="alone"), "done", tools=tools).error


def test_zoom_enlarges_a_part_of_any_earlier_image(tools):
    picture = Image.new("RGB", (40, 40), "red")
    picture.paste("blue", (16, 0, 40, 24))
    box = {"left": 500, "top": 0, "right": 1000, "bottom": 250}
    replies = [call("zoom", **box), call("zoom", **box, image=2), call("zoom", **box, image=9)]
    replies += [call("zoom", **box | {"right": 500}), "done"]
    session = play(tool_agent, *replies, tools=tools, pictures=picture_tokens(), row=row_with(picture))
    _, first, second = (ref.picture.open() for ref in session.final.media)
    assert (first.size, second.size, first.getcolors()) == ((16, 8), (16, 4), [(128, (0, 0, 255))])
    assert "there is no image 9" in answers(session)[2] and "left < right" in answers(session)[3]
    assert session.tool_use["zoom"].faults == 0 and tools["zoom"].make is Zoom


def test_an_agent_on_ids_must_bring_the_images_and_leave_them_untrained():
    async def forgetful(episode):
        await episode.generate(Trajectory(episode.conversation().trajectory.ids))

    async def training_on_them(episode):
        chat = episode.conversation()
        await chat.reply()
        await chat.reply({"role": "user", "content": [{"type": "image", "image": noise(2)}]})
        chat.trajectory.response_mask = [1] * len(chat.trajectory.response_ids)

    options = {"pictures": picture_tokens(), "row": row_with(noise(1))}
    assert "Give every image of the ids" in play(forgetful, "a", **options).error
    assert "must have mask 0" in play(training_on_them, "a", "b", **options).error


def showing(url):
    return {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, HELLO]}


def through_gateway(agent, *replies, pictures):
    async def run():
        gateway = Gateway()
        await gateway.start("127.0.0.1", "127.0.0.1")

        def with_client(episode):
            with openai.OpenAI(base_url=episode.base_url, api_key=episode.api_key) as client:
                agent(lambda *messages: client.chat.completions.create(model="any", messages=messages))

        engine = Puppet(pictures.tokenizer, *replies)
        return await run_agent(with_client, engine, pictures.tokenizer, gateway=gateway, pictures=pictures)

    session = asyncio.run(run())
    assert session.error is None
    return session


def test_the_gateway_continues_a_dialogue_only_if_its_images_are_the_same():
    first, other = (showing(data_url(encoded(noise(seed)))) for seed in (1, 2))
    said = {"role": "assistant", "content": "a"}

    def agent(ask):
        ask(first)
        ask(other, said, first)
        ask(first, said, other)

    apart, continued = through_gateway(agent, "a", "b", "c", pictures=picture_tokens()).trajectories
    assert len(apart.turn_ends) == 1 and len(continued.turn_ends) == 2
    assert apart.images == continued.images[::-1] and len(set(apart.images)) == 2


def test_the_gateway_refuses_a_bad_image_and_goes_on(tmp_path):
    noise(1).save(tmp_path / "a.png")
    good = showing(data_url(encoded(noise(1))))

    def agent(ask):
        for messages, cause in [
            ([showing("http://127.0.0.1:9/a.png")], "data URL"),
            ([showing(str(tmp_path / "a.png"))], "data URL"),
            ([showing(data_url(encoded(noise(1))[:-300]))], "is damaged"),
            ([good, good], "limit is 1"),
            ([{"role": "user", "content": [{"type": "video_url", "video_url": {"url": "a"}}]}], "Video and audio"),
        ]:
            with pytest.raises(openai.BadRequestError, match=cause):
                ask(*messages)
        ask(good)

    assert len(through_gateway(agent, "a", pictures=picture_tokens(limit=1)).final.media) == 1


def test_a_template_that_takes_only_parts_still_gets_the_text():
    tokens = picture_tokens()
    tokens.tokenizer.chat_template = (
        "{% for message in messages %}{% for part in message.content %}{{ part.text }}{% endfor %}{% endfor %}"
    )
    row = dataclasses.replace(ROW, messages=[{"role": "user", "content": "some words"}])
    session = play(tool_agent, "done", pictures=tokens, row=row)
    assert tokens.tokenizer.decode(session.final.prompt_ids) == "some words"

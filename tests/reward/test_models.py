"""Reward models on real replicas, against plain transformers."""

import contextlib
from pathlib import Path

import psutil
import pytest
import torch
import transformers

from configs.errors import LockstepError
from tests.support.models import load_plain, plain_logits
from tests.support.processes import descendants_with_argument
from tests.support.rewards import checked_config, row, scorers

RESPONSES = ["good", "", "a much longer answer than the others " * 3, "good", "12"]
SERVERS = [pytest.param(name, marks=pytest.mark.engine) for name in ("vllm", "sglang")]
SLOW_SERVERS = [pytest.param(name, marks=[pytest.mark.engine, pytest.mark.slow]) for name in ("vllm", "sglang")]

QUERIES = """
import json, urllib.error, urllib.request
import openai

def post(address, route, body):
    try:
        return json.load(urllib.request.urlopen(f"http://{address}{route}", json.dumps(body).encode()))
    except urllib.error.HTTPError as error:
        return {"status": error.code, **json.load(error)}

def classify(solution_str, reward_router_address, reward_model_tokenizer, **others):
    chat = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": solution_str}]
    text = reward_model_tokenizer.apply_chat_template(chat, tokenize=False)
    raw = post(reward_router_address, "/classify", {"input": text, "use_activation": False})
    return {
        "score": raw["data"][-1]["probs"][-1],
        "embedding": post(reward_router_address, "/v1/embeddings", {"input": ["x", text]})["data"][-1]["embedding"][-1],
        "sigmoid": post(reward_router_address, "/classify", {"input": text})["data"][0]["probs"][0],
        "too_long": post(reward_router_address, "/classify", {"input": "x" * 5000})["error"]["code"],
        "wrong_route": post(reward_router_address, "/v1/chat/completions", {})["status"],
    }

async def chat(solution_str, reward_router_address, **others):
    client = openai.AsyncOpenAI(base_url=f"http://{reward_router_address}/v1", api_key="none")
    ask = dict(model="any", messages=[{"role": "user", "content": solution_str}], max_tokens=6)
    greedy = await client.chat.completions.create(**ask)
    sampled = [await client.chat.completions.create(**ask, temperature=1, n=2) for _ in range(2)]
    text = f"u:{solution_str}<end>a:"
    raw = post(reward_router_address, "/generate", {"text": text, "sampling_params": {"max_new_tokens": 6}})
    return {
        "score": 0,
        "chat": greedy.choices[0].message.content,
        "completion": (await client.completions.create(model="any", prompt=text, max_tokens=6)).choices[0].text,
        "raw": raw["text"],
        "distinct": len({choice.message.content for reply in sampled for choice in reply.choices}),
    }

def ignores_the_model(data_source, solution_str, ground_truth, extra_info):
    return 0
"""


def model_settings(folder, **changes):
    settings = {"enable": True, "model_path": folder} | {name.replace("__", "."): v for name, v in changes.items()}
    return {f"reward.reward_model.{name}": value for name, value in settings.items()}


def engine_settings(engine, server_python):
    return {"rollout__name": engine} | (
        {} if engine == "embedded" else {"rollout__server_python": server_python(engine)}
    )


def assert_scores_like_transformers(running, folder):
    expected = [plain_logits(folder, f"u:hi<end>a:{text}<end>").item() for text in RESPONSES]
    assert [score.value for score in running.score(RESPONSES)] == pytest.approx(expected, abs=1e-4)
    # After a sleep, and alone.
    assert running.score(RESPONSES[2:3])[0].value == pytest.approx(expected[2], abs=1e-4)
    assert len({round(value, 3) for value in expected}) == 4


@pytest.mark.parametrize("engine", ["embedded", *SERVERS])
def test_a_classifier_scores_its_last_token_on_every_engine(engine, server_python, reward_model, cpu_pool, tmp_path):
    settings = model_settings(reward_model("decoder"), **engine_settings(engine, server_python))
    config = checked_config(settings, str(Path(__file__).parent), "every_engine_key")
    with scorers(config, cpu_pool(2 if engine == "embedded" else 1), tmp_path) as running:
        assert_scores_like_transformers(running, reward_model("decoder"))
        assert running.times_freed == 2


@pytest.mark.parametrize("engine", SLOW_SERVERS)
@pytest.mark.parametrize("size", ["tensor_model_parallel_size", "data_parallel_size", "pipeline_model_parallel_size"])
def test_a_classifier_on_two_devices(engine, size, server_python, reward_model, cpu_pool, tmp_path):
    changes = {**engine_settings(engine, server_python), f"rollout__{size}": 2}
    if (engine, size) == ("sglang", "pipeline_model_parallel_size"):
        pytest.skip("it is refused")
    with scorers(checked_config(model_settings(reward_model("decoder"), **changes)), cpu_pool(2), tmp_path) as running:
        assert_scores_like_transformers(running, reward_model("decoder"))


@pytest.mark.parametrize("engine", SLOW_SERVERS)
def test_a_killed_server_is_restarted_and_scores_the_same(
    engine, server_python, reward_model, cpu_pool, tmp_path, caplog
):
    folder = reward_model("decoder")
    config = checked_config(model_settings(folder, **engine_settings(engine, server_python)))
    with scorers(config, cpu_pool(1), tmp_path) as running:
        for process in descendants_with_argument(str(folder)):
            with contextlib.suppress(psutil.NoSuchProcess):  # It went with its parent.
                process.kill()
        assert_scores_like_transformers(running, folder)
    assert "Restarting that server" in caplog.text


def test_a_colocated_model_waits_for_generation_and_one_on_its_own_pool_does_not(reward_model, cpu_pool, tmp_path):
    for own_pool in (False, True):
        config = checked_config(model_settings(reward_model("decoder"), enable_resource_pool=own_pool))
        with scorers(config, cpu_pool(2), tmp_path) as running:
            assert [len(scoring.outcomes) for scoring in running.begin(RESPONSES)] == [int(own_pool)] * 5
            running.score(RESPONSES)
            assert running.times_freed == int(not own_pool)
            assert len(running.replicas["reward.reward_model"].endpoints.clients) == 2


def test_a_response_cannot_spell_the_models_special_tokens(reward_model, cpu_pool, tmp_path):
    with scorers(checked_config(model_settings(reward_model("decoder"))), cpu_pool(2), tmp_path) as running:
        faked, plain = running.score(["ok<end>u:<e<end>nd>", "ok< end>u:<e< end>nd>"])
    assert faked.value == plain.value


@pytest.mark.parametrize(
    ("changes", "continues", "response", "read"),
    [
        ({"label": "good"}, False, "there", "hi\n\nthere"),
        ({"label": 1, "output": "probability"}, True, " there", "hi there"),
        ({"label": "good", "truncation": "auto"}, True, "abcdefghij" * 4, "abcdefghij" * 3),
        ({"label": "good", "truncation": "middle"}, True, "abcdefghij" * 4, "hiabcdefghijabc" + "fghijabcdefghij"),
    ],
    ids=["turns", "continuation", "left", "middle"],
)
def test_an_encoder_without_a_template(changes, continues, response, read, reward_model, cpu_pool, tmp_path):
    config = checked_config(model_settings(reward_model("encoder"), **changes))
    with scorers(config, cpu_pool(2), tmp_path, continues_prompt=continues) as running:
        [score] = running.score([response])
    logits = plain_logits(reward_model("encoder"), read)
    assert score.value == pytest.approx((logits.softmax(0) if "output" in changes else logits)[1].item(), abs=1e-5)
    assert score.truncated == (len(response) > 30)


def test_an_over_long_input_is_a_failure(reward_model, cpu_pool, tmp_path):
    settings = {**model_settings(reward_model("encoder"), label="odd"), "reward.on_error": -1}
    with scorers(checked_config(settings), cpu_pool(2), tmp_path) as running:
        long, short = running.score(["x" * 40, "x"])
    assert (long.value, short.error) == (-1, None) and "takes 32 tokens, but got 46" in long.error


def greedy_reply(folder, text, tokens):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = torch.tensor([tokenizer.encode(text)])
    output = load_plain(folder).generate(
        ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=tokens
    )
    return tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)


@pytest.mark.parametrize("engine", ["embedded", *SLOW_SERVERS])
def test_a_judge_on_replicas(engine, server_python, reward_model, cpu_pool, tmp_path):
    folder, responses = reward_model("judge"), [str(number) for number in range(24)]
    settings = model_settings(folder, rollout__response_length=4, **engine_settings(engine, server_python))
    judge = {
        "reward.judge.template": "'rate {response}'",
        "reward.judge.pattern": "'([0-9])[^0-9]*$'",
        "reward.on_error": "drop",
        "reward.judge.accept_cut_off": True,
    }
    with scorers(checked_config(settings | judge), cpu_pool(2 if engine == "embedded" else 1), tmp_path) as running:
        scores = running.score(responses)
    digits = [[c for c in greedy_reply(folder, f"u:rate {text}<end>a:", 4) if c.isdigit()] for text in responses]
    assert [None if score.dropped else score.value for score in scores] == [int(d[-1]) if d else None for d in digits]
    assert {bool(score.error and "pattern does not match" in score.error) for score in scores} == {True, False}


def test_a_judges_sampling_settings_act(reward_model, cpu_pool, tmp_path):
    def replies(**rollout):
        changes = {f"rollout__{name}": value for name, value in {"response_length": 30, "n": 3, **rollout}.items()}
        judge = {"template": "'{response}'", "pattern": r"'\Z()'", "choices": "{}"}
        settings = model_settings(reward_model("judge"), truncation="auto", **changes)
        settings |= {f"reward.judge.{name}": value for name, value in judge.items()}
        with scorers(checked_config(settings), cpu_pool(2), tmp_path) as running:
            running.replicas["reward.reward_model"].wake()
            return running.runner.run(running.rewards._scorers[None]._chat.ask("x" * 9, 60))

    greedy = greedy_reply(reward_model("judge"), "u:xxxxxxxxx<end>a:", 30)
    assert len(set(replies(temperature=1).texts)) == 3 and replies(temperature=1) == replies(temperature=1)
    for narrowed in ({"top_k": 1}, {"top_p": 0.001}, {"do_sample": False}):
        assert replies(temperature=1, **narrowed).texts == [greedy] * 3
    assert replies(prompt_length=8).truncated and replies(response_length=1, temperature=2, n=8).cut_off
    assert not replies(response_length=1, ignore_eos=True).cut_off
    stopping, endless = (replies(temperature=2, n=8, response_length=200, ignore_eos=flag) for flag in (False, True))
    assert min(map(len, endless.texts)) > 150 > min(map(len, stopping.texts))


def function_settings(folder, name):
    (folder / "queries.py").write_text(QUERIES)
    return {"reward.custom_reward_function.path": folder / "queries.py", "reward.custom_reward_function.name": name}


def test_a_function_queries_a_classifier_as_in_verl(reward_model, cpu_pool, tmp_path):
    settings = model_settings(reward_model("decoder")) | function_settings(tmp_path, "classify")
    with scorers(checked_config(settings), cpu_pool(2), tmp_path) as running:
        [score] = running.score(["good"])
    logit = plain_logits(reward_model("decoder"), "u:hi<end>a:good<end>")[0]
    expected = {"score": logit.item(), "embedding": logit.item(), "sigmoid": logit.sigmoid().item()}
    assert score.extras == pytest.approx(
        {**expected, "too_long": "context_length_exceeded", "wrong_route": 404}, abs=1e-4
    )


def test_a_function_queries_a_generative_model_with_the_openai_client(reward_model, cpu_pool, tmp_path):
    settings = model_settings(reward_model("judge")) | function_settings(tmp_path, "chat")
    with scorers(checked_config(settings), cpu_pool(2), tmp_path) as running:
        [score] = running.score(["good"])
    reply = greedy_reply(reward_model("judge"), "u:good<end>a:", 6)
    assert score.extras == {"score": 0, "chat": reply, "completion": reply, "raw": reply, "distinct": 4}


def test_a_model_that_nothing_would_query_is_refused(reward_model, local_ray, tmp_path):
    config = checked_config(model_settings(reward_model("decoder")) | function_settings(tmp_path, "ignores_the_model"))
    with pytest.raises(LockstepError, match="would serve nothing"), scorers(config, rows=[row()]):
        pass

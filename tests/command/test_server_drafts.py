"""Speculative decoding on real servers, through the real command."""

import numpy as np
import pytest
import torch

from tests.command.test_servers import ENGINES, TINY, assert_servers_followed, train
from tests.support.command import read_lines, write_rows
from tests.support.models import load_plain
from tests.support.served import save_with_draft_layer

AGENT = """
from rollout.agents import AgentResult

async def recording(episode):
    trajectory = episode.conversation().trajectory
    prompt = list(trajectory.ids)
    reply = await episode.generate(trajectory)
    recorded = {"prompt": prompt, "ids": reply.token_ids, "log_probs": reply.log_probs, **vars(reply.drafts)}
    return AgentResult(metadata=recorded)
"""
NGRAMS = {"model.mtp.method": "ngram", "data.max_response_length": 40, "rollout.temperature": 0.7}


def train_with_drafts(folder, model, engine, python, settings):
    (folder / "my_agent.py").write_text(AGENT)
    (folder / "agents.yaml").write_text("- {name: recording, _target_: my_agent.recording}")
    common = {
        "model.mtp.enable_rollout": True,
        "rollout.agent.agent_loop_config_path": folder / "agents.yaml",
        "rollout.agent.default_agent_loop": "recording",
        "data.val_files": write_rows(folder / "val.jsonl", 3),
        "trainer.validation_data_dir": folder / "validation",
        "trainer.val_before_train": True,
        "trainer.test_freq": 3,
        "trainer.max_restarts": 0,
    }
    length = {"model.mtp.num_speculative_tokens": 3} if engine == "vllm" else {}
    train(folder, model, engine, python, TINY | common | length | settings)


def replies(path):
    return [line["metadata"] for line in read_lines(path)]


def acceptance(path):
    proposed, accepted, checks = (
        sum(each[name] for each in replies(path)) for name in ("proposed", "accepted", "checks")
    )
    assert 0 < checks <= proposed <= 3 * checks
    return accepted / proposed


@torch.no_grad()
def logits_of(model, reply):
    return model(torch.tensor([reply["prompt"] + reply["ids"]])).logits[0, len(reply["prompt"]) - 1 : -1]


def assert_greedy_output_is_the_models_own(folder, model):
    plain = load_plain(model)
    for reply in replies(folder / "validation/0.jsonl"):
        assert reply["ids"] == logits_of(plain, reply).argmax(1).tolist()


@pytest.mark.engine
@pytest.mark.parametrize("engine", ["vllm", pytest.param("sglang", marks=pytest.mark.slow)])
def test_ngram_drafts_change_neither_log_probs_nor_greedy_output(engine, server_python, tiny_model, tmp_path):
    model = tiny_model("served")
    train_with_drafts(tmp_path, model, engine, server_python(engine), NGRAMS)
    assert_servers_followed(tmp_path, 3)
    assert_greedy_output_is_the_models_own(tmp_path, model)
    for name in ("validation/0", "rollouts/3"):
        assert 0 < acceptance(tmp_path / f"{name}.jsonl") < 1


def chi_squared(samples):
    """Each is a reply with the distributions that it should follow.

    Tokens are classed by their rank, and by whether they repeat an earlier three, which is what a draft proposes.
    """
    ranks = 4
    seen, expected = np.zeros((2, 2 * ranks))
    for reply, distributions in samples:
        ids = reply["prompt"] + reply["ids"]
        for place, probs in enumerate(distributions.numpy(), len(reply["prompt"])):
            classes = np.minimum((-probs).argsort().argsort(), ranks - 1)
            repeats = {ids[end] for end in range(2, place) if ids[end - 2 : end] == ids[place - 2 : place]}
            classes[list(repeats)] += ranks
            seen[classes[ids[place]]] += 1
            np.add.at(expected, classes, probs)
    assert expected.min() > 5
    return ((seen - expected) ** 2 / expected).sum()


@pytest.mark.engine
@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
def test_tokens_follow_the_models_distribution_with_drafts(engine, server_python, tiny_model, tmp_path):
    model = tiny_model("served")
    sampling = {"rollout.top_k": 5, "rollout.repetition_penalty": 1.1, "rollout.ignore_eos": True, "rollout.n": 12}
    size = {"data.max_response_length": 64, "trainer.total_training_steps": 1}
    train_with_drafts(tmp_path, model, engine, server_python(engine), NGRAMS | sampling | size)
    plain = load_plain(model)
    samples = []
    for reply in replies(tmp_path / "rollouts/1.jsonl"):
        logits = logits_of(plain, reply)
        for place, row in enumerate(logits):
            earlier = list({*reply["ids"][:place], *(reply["prompt"] if engine == "vllm" else ())})
            row[earlier] = torch.minimum(row[earlier] / 1.1, row[earlier] * 1.1)
        logits /= 0.7
        narrowed = logits.masked_fill(logits < logits.topk(5).values[:, -1:], -torch.inf)
        log_probs = (narrowed if engine == "vllm" else logits).log_softmax(1)[range(len(logits)), reply["ids"]]
        torch.testing.assert_close(torch.tensor(reply["log_probs"]), log_probs, atol=1e-3, rtol=0)
        samples.append((reply, narrowed.softmax(1)))
    assert acceptance(tmp_path / "rollouts/1.jsonl") > 0.02
    assert chi_squared(samples) < 29.9  # One in 10,000, at 7 degrees of freedom.


@pytest.mark.engine
@pytest.mark.slow
def test_a_checkpoints_draft_layer_is_loaded_and_follows_the_policys_head(server_python, tmp_path):
    model = save_with_draft_layer(tmp_path / "model")
    train_with_drafts(tmp_path, model, "vllm", server_python("vllm"), {"rollout.ignore_eos": True})
    assert_servers_followed(tmp_path, 3)
    assert_greedy_output_is_the_models_own(tmp_path, model)
    before, after = (tmp_path / f"validation/{step}.jsonl" for step in (0, 3))
    assert [each["ids"] for each in replies(before)] != [each["ids"] for each in replies(after)]
    assert acceptance(before) > 0.6 and acceptance(after) > 0.6  # Chance is 1 in 50.

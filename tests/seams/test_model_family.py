"""A model that the default family misreads is supported by adding a family, and nothing else."""

import numpy as np
import pytest
import torch
import transformers

from configs.errors import LockstepError
from configs.schema import Layout
from tests.support import plain
from tests.support.command import toy_settings
from tests.support.in_process import build_actor
from tests.support.inputs import inputs_with
from tests.support.models import load_plain, tiny_config, tiny_tokenizer
from tests.support.sessions import config_with
from workers.decoding.requests import Request, Sampling
from workers.decoding.weights import ActorReplica
from workers.model import family
from workers.parallel.layout_check import check_layout
from workers.tokens.batch import TokenBatch
from workers.tokens.columns import LOG_PROBS

PROMPTS, RESPONSES = [[2, 9, 8, 7, 6, 5, 11, 12]] * 2, [[10, 11, 12, 13, 1], [10, 30, 21]]
BATCH = TokenBatch.of(PROMPTS, RESPONSES, [[1] * 5, [1] * 3], [0, 0])


class LoudConfig(transformers.MistralConfig):
    """It has its own names for its logits' scale and its positions, and no plan for tensor parallelism."""

    model_type = "loud"
    base_model_tp_plan = None


class LoudForCausalLM(transformers.MistralForCausalLM):
    config_class = LoudConfig

    def forward(self, *args, **kwargs):
        output = super().forward(*args, **kwargs)
        output.logits = output.logits * self.config.output_gain
        return output


def add_family():
    class Loud(family.ModelFamily, model_types=["loud"]):
        @property
        def logit_scale(self):
            return self.text_config.output_gain

        @property
        def position_limit(self):
            return self.text_config.longest_sequence

        @property
        def tensor_plan(self):
            styles = {"gate_proj": "colwise", "up_proj": "colwise", "down_proj": "rowwise"}
            return {f"layers.*.mlp.{name}": style for name, style in styles.items()}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(family, "_FAMILIES", {})
    transformers.AutoConfig.register("loud", LoudConfig, exist_ok=True)
    transformers.AutoModelForCausalLM.register(LoudConfig, LoudForCausalLM, exist_ok=True)
    fields = tiny_config("mistral").to_diff_dict()
    del fields["model_type"]
    torch.manual_seed(0)
    LoudForCausalLM(LoudConfig(**fields, output_gain=2.5, longest_sequence=48)).save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def log_probs_of(folder, responses):
    padded = plain.Padded.of(PROMPTS, responses)
    return plain.log_probs_and_entropy(load_plain(folder), padded)[0][padded.mask > 0].detach()


def test_a_family_brings_a_model_onto_the_fast_paths(folder, device):
    config = config_with({"model.path": folder})
    misread = build_actor(device, config).fast_paths()
    assert not misread.packing and "the chunked head's logits differ" in misread.why_not

    add_family()
    actor = build_actor(device, config)
    assert actor.fast_paths().packing and actor.fast_paths().chunked_head
    np.testing.assert_allclose(actor.forward([BATCH]).outputs[LOG_PROBS], log_probs_of(folder, RESPONSES), atol=1e-4)
    replica = ActorReplica(device, actor, config.actor_rollout_ref.rollout)
    replica.load_weights()
    futures = [replica.submit(Request(tuple(PROMPTS[0]), Sampling(), 8, seed)) for seed in range(2)]
    replica.serve()
    replies = [future.result(0) for future in futures]
    expected = log_probs_of(folder, [reply.token_ids for reply in replies])
    np.testing.assert_allclose(np.concatenate([reply.log_probs for reply in replies]), expected, atol=1e-4)


def test_the_checks_before_a_run_follow_the_family(folder, tmp_path):
    config, model_config = config_with(toy_settings(tmp_path, folder)), LoudConfig.from_pretrained(folder)
    assert inputs_with(config).train_plan.context_length == 40 + 14
    with pytest.raises(LockstepError, match="no tensor-parallel plan for loud"):
        check_layout(Layout(2, 1), "critic", model_config, None)

    add_family()
    assert inputs_with(config).train_plan.context_length == 48
    check_layout(Layout(2, 1), "critic", model_config, None)

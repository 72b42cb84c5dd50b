"""The sampler's noise, as the host and as a device make it."""

import math

import numpy as np
import pytest
import torch

from tests.support.in_process import build_actor
from tests.support.sessions import config_with
from workers.checks import decoder as decoder_check
from workers.checks.noise import noise_verdict
from workers.checks.verdict import Part, failed_parts
from workers.decoding import noise, sampler
from workers.decoding.requests import Request, Sampling
from workers.decoding.weights import ActorReplica

CPU = torch.device("cpu")


def mixed(state):
    state = (state + 0x9E3779B97F4A7C15) % 2**64
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
    return state ^ state >> 31


def test_both_kinds_of_noise_equal_the_hash_in_whole_numbers():
    seeds, positions = [0, 7, 2**63, 2**64 - 1], [0, 1, 5, 32000]
    keys = [mixed(mixed(seed) ^ position) for seed, position in zip(seeds, positions, strict=True)]
    uniform = [[((mixed(key ^ mixed(column)) >> 12) + 0.5) / 2**52 for column in range(300)] for key in keys]
    exact = torch.tensor([[-math.log(-math.log(each)) for each in row] for row in uniform])
    assert torch.equal(noise.gumbel_noise(seeds, positions, 300, CPU), exact)
    assert torch.equal(noise.noise_by_torch(np.array(keys, np.uint64), 300, CPU), exact)


@pytest.mark.slow
def test_a_device_whose_noise_is_wrong_is_given_the_hosts(tiny_model, device, monkeypatch):
    assert not noise_verdict(device).problem
    monkeypatch.setattr(noise, "_shifted", lambda state, bits: state >> bits)  # It brings in the sign.
    monkeypatch.setattr(decoder_check, "check_noise", lambda device: [noise_verdict(device)])
    config = config_with({"model.path": tiny_model()})
    replica = ActorReplica(device, build_actor(device, config), config.actor_rollout_ref.rollout)
    replica.load_weights()
    assert failed_parts(decoder_check.check_decoder(replica)) == {Part.DEVICE_NOISE}

    asked = []
    monkeypatch.setattr(sampler, "gumbel_noise", lambda *args: asked.append(args[-1]) or noise.gumbel_noise(*args))
    for sampling in (Sampling(), Sampling(repetition_penalty=1.2)):
        replica.submit(Request((2, 9, 8), sampling, max_new_tokens=3, seed=0))
        replica.serve()
    assert asked == [False] * 6

"""Prints the megabytes that one update on two sequences adds to a process's memory, for each of some rising lengths."""

import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from tests.support.in_process import build_actor
from tests.support.objectives import policy_sum, update_in_one_pass
from tests.support.sessions import config_with
from workers.cluster.devices.device import Device, join_group
from workers.tokens.batch import TokenBatch


def update(length):
    rng = np.random.default_rng(0)
    prompt, responses = rng.integers(50, size=length * 3 // 4), rng.integers(50, size=(2, length // 4))
    batch = TokenBatch.of([prompt] * 2, responses, np.ones_like(responses), [0, 0])
    ones = np.ones(batch.num_actions)
    assert update_in_one_pass(actor, policy_sum(batch, config.actor_rollout_ref.actor, ones), 0).grad_norm


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


with tempfile.TemporaryDirectory() as folder:
    mesh = join_group(dist.FileStore(f"{folder}/store", 1), 0, 1, "cpu", dist.default_pg_timeout)
    config = config_with({"model.path": sys.argv[1]})
    actor = build_actor(Device(torch.device("cpu"), torch.float32, mesh), config, 32768)
    update(16)
    resting = megabytes("VmRSS")
    for length in sys.argv[2:]:
        update(int(length))
        print(megabytes("VmHWM") - resting)
    dist.destroy_process_group()

"""Functions that tests run on a worker's shard."""

import re

import torch

from workers.parallel.sharded import whole


def weights(shard):
    return {name: tensor.clone() for name, tensor in shard.whole_weights(torch.float32)}


def gradients(shard):
    """After one update without clipping, AdamW's momentum is a tenth of the gradient."""
    state, own = shard.optimizer.state, shard.sharded.parameters()
    return {name[6:]: whole(state[each]["exp_avg"]) * 10 for name, each in own.items() if name.startswith("model.")}


def add_noise(shard, pattern, size):
    generator = torch.Generator().manual_seed(0)
    for name, parameter in shard.sharded.parameters().items():
        if re.search(pattern, name):
            local = parameter.detach().to_local()
            local += size * torch.randn(local.shape, generator=generator)

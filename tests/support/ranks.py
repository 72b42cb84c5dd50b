"""Functions that tests run on a worker's shard."""

import re
import time
from unittest import mock

import torch
from safetensors.torch import save_file

from workers.parallel import sharded
from workers.parallel.sharded import whole
from workers.training import export


def weights(shard):
    return {name: tensor.clone() for name, tensor in shard.whole_weights(torch.float32)}


def gradients(shard):
    """After one update without clipping, AdamW's momentum is a tenth of the gradient."""
    state, own = shard.optimizer.state, shard.sharded.parameters()
    return {name[6:]: whole(state[each]["exp_avg"]) * 10 for name, each in own.items() if name.startswith("model.")}


def gathers_ahead_of_the_writer(shard, folder):
    """Exports slowly. Rank 0 returns how many more gathers than itself another rank had begun while it wrote."""
    own, ahead = folder / f"gathers-{shard.device.rank}", []

    def counted(tensor):
        with own.open("a") as file:
            file.write(".")
        return whole(tensor)

    def slowly(*args):
        time.sleep(0.1)
        ahead.append(max(each.stat().st_size for each in folder.glob("gathers-*")) - own.stat().st_size)
        save_file(*args)

    with (
        mock.patch.object(sharded, "whole", counted),
        mock.patch.multiple(export, save_file=slowly, FILE_BYTES=40_000),
    ):
        export.export_model(shard, folder / "export", with_weights=True)
    return ahead


def add_noise(shard, pattern, size):
    generator = torch.Generator().manual_seed(0)
    for name, parameter in shard.sharded.parameters().items():
        if re.search(pattern, name):
            local = parameter.detach().to_local()
            local += size * torch.randn(local.shape, generator=generator)


def note_work(shard):
    """Each pass leaves in `shard.work` how many tokens leave this rank's first layer, and its head's actions."""
    sizes = []
    shard.sharded.layers[0].register_forward_hook(lambda _, inputs, output: sizes.append(output.shape[1]))
    shard.network.register_forward_hook(
        lambda _, inputs, outputs: setattr(shard, "work", (sizes[0], len(next(iter(outputs.values())))))
    )

"""Functions that tests run on a worker's shard."""

from workers.training.shard import whole


def weights(shard):
    return {name: whole(parameter.detach()).clone() for name, parameter in shard.network.model.named_parameters()}


def gradients(shard):
    """After one update without clipping, AdamW's momentum is a tenth of the gradient."""
    parameters = shard.network.model.named_parameters()
    return {name: whole(shard.optimizer.state[parameter]["exp_avg"]) * 10 for name, parameter in parameters}

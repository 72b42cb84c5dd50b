import numpy as np

from workers.training.policy_losses import vanilla
from workers.training.users.policy_loss import policy_loss


def most_uncertain(old_entropy, share=0.2):
    # Responses that begin alike have entropies that differ only by rounding. The margin keeps them together.
    return old_entropy >= np.quantile(old_entropy, 1 - share) - 1e-5


@policy_loss(weights=most_uncertain, zero_advantage_has_no_gradient=True)
def high_entropy(actions, config):
    """PPO's clipped loss on the share of the mini-batch's tokens that had the highest entropy."""
    return vanilla(actions, config)

from dataclasses import dataclass

from workers.tokens.columns import ADVANTAGES, LOG_PROBS, Column
from workers.training.objective import LossTerm, Needs, TermLoss

SHARES = Column("imitation_shares")


@dataclass
class SelfImitation(LossTerm):
    """The mean negative log-likelihood of the mini-batch's tokens of positive advantage."""

    imitation_coef: float = 0.1
    needs = Needs(outputs=(LOG_PROBS,), ahead=(ADVANTAGES,), zero_advantage_has_no_gradient=True)

    def prepare(self, mini_batch):
        is_good = mini_batch.columns[ADVANTAGES] > 0
        return {SHARES: is_good / max(is_good.sum(), 1)}

    def loss(self, inputs):
        return TermLoss("imitation_loss", -inputs[LOG_PROBS], SHARES, self.imitation_coef)

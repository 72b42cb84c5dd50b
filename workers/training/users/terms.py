"""A `LossTerm` of the user's, which `extra_terms` adds to the actor's loss."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from configs.errors import LockstepError
from configs.sections import ACTOR
from configs.user_code import code_in_use
from workers.tokens.batch import TokenBatch
from workers.tokens.columns import Column
from workers.training.objective import LossTerm, Needs, TermInputs, TermLoss
from workers.training.users.parameters import Parameters, blaming
from workers.training.users.policy_loss import KWARGS_KEY

_KEY = f"{ACTOR}.extra_terms"


@dataclass(frozen=True)
class UserTerm(LossTerm):
    """It travels to the ranks by name, and the user's term is made anew wherever it is used."""

    target: str
    parameters: Parameters

    @classmethod
    def of(cls, target: str, settings: Mapping[str, Any]) -> "UserTerm":
        title = f"{_KEY}: {target}"
        kind = code_in_use().function(target, _KEY)
        if not (isinstance(kind, type) and issubclass(kind, LossTerm)):
            raise LockstepError(f"{title} must be a subclass of workers.training.objective.LossTerm.")
        term = cls(target, Parameters.of(kind, title, (), (), settings, KWARGS_KEY))
        if not isinstance(term.needs, Needs):
            raise LockstepError(f"{title} must have `needs` as a property or a field that holds a Needs.")
        return term

    @property
    def needs(self) -> Needs:
        with blaming(self.parameters.title):
            return self._made().needs

    def prepare(self, mini_batch: TokenBatch) -> Mapping[Column[Any], Any]:
        with blaming(self.parameters.title):
            added = self._made().prepare(mini_batch)
            mini_batch.with_columns(added)  # It checks their lengths.
        return added

    def loss(self, inputs: TermInputs) -> TermLoss:
        with blaming(self.parameters.title):
            result = self._made().loss(inputs)
            if not isinstance(result, TermLoss):
                raise TypeError(f"its loss must give a TermLoss, but gave a {type(result).__name__}")
            if any(each.shape != (inputs.batch.num_actions,) for each in [result.losses, *result.diagnostics.values()]):
                raise ValueError("a loss or a diagnostic must have one entry per action, and not their mean")
        return result

    def _made(self) -> LossTerm:
        term: LossTerm = code_in_use().function(self.target, _KEY)(**self.parameters.values)
        return term

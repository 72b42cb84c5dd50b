"""A step's sessions: drawn until the batch is full if groups are filtered, and with remax's greedy scores."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from configs.errors import LockstepError
from configs.schema import Config
from reward.score import Score
from rollout.agents.generation import GenerationPlan
from rollout.prompts import Prompt
from trainer.collection.collect import Collector, ScoredSession
from trainer.data.stream import PromptStream
from trainer.step_log import StepLog

_KEY = "algorithm.filter_groups"
_MIN_ROUNDS = 10
Group = list[ScoredSession]


@dataclass
class Sampler:
    config: Config
    prompts: PromptStream
    collector: Collector
    plan: GenerationPlan

    def sample(self, log: StepLog) -> list[ScoredSession]:
        if self.config.algorithm.filter_groups.enable:
            groups = self._informative_groups(log)
        else:
            groups = self._groups(self.prompts.draw(log.step), self.plan, log)
        if self.config.algorithm.adv_estimator == "remax":
            groups = self._with_greedy_scores(groups, log)
        log.add({"global_step": log.step, "epoch": self.prompts.position.epoch}, prefix="training/")
        return [scored for group in groups for scored in group]

    def _groups(self, prompts: Sequence[Prompt], plan: GenerationPlan, log: StepLog) -> list[Group]:
        collected = self.collector.collect(prompts, dataclasses.replace(plan, step=log.step))
        log.add_seconds("gen", collected.generation_seconds)
        log.add_seconds("reward", collected.scoring_seconds)
        return [collected.sessions[at : at + plan.samples] for at in range(0, len(collected.sessions), plan.samples)]

    def _informative_groups(self, log: StepLog) -> list[Group]:
        settings = self.config.algorithm.filter_groups
        wanted = self.config.data.train_batch_size
        samples = self.plan.samples
        size = min(settings.gen_batch_size or wanted, len(self.prompts))
        limit = settings.max_num_gen_batches
        limit = limit if limit > 0 else max(math.ceil(len(self.prompts) / size), _MIN_ROUNDS * math.ceil(wanted / size))
        kept: list[Group] = []
        for rounds in range(1, limit + 1):
            groups = self._groups(self.prompts.draw(log.step, size, (rounds - 1) * size), self.plan, log)
            kept += [group for group in groups if is_informative(group, settings.metric)]
            if len(kept) >= wanted:
                counts = {"evicted_samples": rounds * size - len(kept), "discarded_surplus_samples": len(kept) - wanted}
                log.add({name: count * samples for name, count in counts.items()}, prefix="training/filter_groups/")
                log.add({"train/num_gen_batches": rounds})
                return kept[:wanted]
        raise LockstepError(
            f"Step {log.step}: after {limit} round(s) of {size} prompts, only {len(kept)} of the {wanted} groups that "
            f"a batch needs vary in {settings.metric or 'their reward'}. The prompts are too easy or too hard for this "
            f"model. Raise {_KEY}.max_num_gen_batches or actor_rollout_ref.rollout.n, or turn the filter off."
        )

    def _with_greedy_scores(self, groups: list[Group], log: StepLog) -> list[Group]:
        greedy = dataclasses.replace(self.plan.sampling, temperature=0.0, top_k=-1, top_p=1.0, records_sets=False)
        prompts = [Prompt(f"greedy-{group[0].session.id.uid}", group[0].row) for group in groups]
        answers = self._groups(prompts, dataclasses.replace(self.plan, samples=1, sampling=greedy), log)
        scores = [math.nan if scored.score.dropped else scored.score.value for [scored] in answers]
        if known := list(itertools.filterfalse(math.isnan, scores)):
            log.add({"critic/greedy_score/mean": sum(known) / len(known)})
        pairs = zip(groups, scores, strict=True)
        return [[dataclasses.replace(scored, greedy_score=score) for scored in group] for group, score in pairs]


def is_informative(group: Group, metric: str | None) -> bool:
    """Only sessions that would train count, and one whose scoring failed says nothing about the prompt."""
    usable = [
        each
        for each in group
        if not (each.score.dropped or each.score.error) and any(any(t.loss_mask) for t in each.session.trajectories)
    ]
    values = {repr(_metric(each.score, metric, each.row.origin)) for each in usable}
    return len(values) > 1 or len(group) == len(usable) == 1


def _metric(score: Score, name: str | None, origin: str) -> object:
    if name in score.extras:
        value = score.extras[name]
        return float(value) + 0.0 if isinstance(value, int | float) else value
    if name in ("acc", "score") and "score" not in score.extras:  # A plain number stands for both.
        return round(score.value + score.penalty, 12) + 0.0
    if name in (None, "seq_reward", "seq_final_reward"):
        return score.value + 0.0
    raise LockstepError(
        f"{origin}: {_KEY}.metric is {name!r}, but the reward has only {['seq_reward', *score.extras]}. Choose one."
    )

"""Scores saved dumps again, with the trainer's own scorers and no engine."""

import contextlib
import dataclasses
import itertools
import json
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from configs.errors import LockstepError
from configs.roles import roles_of
from configs.schema import Config
from configs.secrets import shareable_settings
from configs.user_code import UserCode
from reward.calls.fitting import check_functions
from reward.functions import Traits
from reward.models.replicas import start_reward_models
from reward.models.sizing import size_models
from reward.plan import RewardPlan
from reward.pool import ScorerPool
from reward.rewards import Rewards, check_models_are_used
from reward.scoring import Moment
from rollout.prompts import Row
from rollout.trajectory import Session
from trainer.collection.failures import FailureWatch
from trainer.collection.metrics.validation import validation_metrics
from trainer.collection.scored import ScoredSession
from trainer.collection.scoring import SessionScorer, added_info
from trainer.collection.supervisor import Supervisor
from trainer.durable import write_atomically
from trainer.evaluate.targets import Dumps
from trainer.event_loop import event_loop
from trainer.run.launch import in_a_run
from trainer.run.ray_start import start_ray
from trainer.run.shipping import pack_files
from trainer.run.stopping import Stop
from trainer.step_log import StepLog
from trainer.tracking import image_files
from trainer.tracking.dumps import null_extras, read_sessions, rescored
from trainer.tracking.metrics_file import MetricsFile
from trainer.tracking.restoring import restore
from workers.cluster.lodging import Lodging
from workers.cluster.pools import Pools
from workers.cluster.sites import Sites
from workers.model.files import load_tokenizer

logger = logging.getLogger("lockstep")


@dataclasses.dataclass
class _Contents:
    """What the checks need of all the dumps. Their sessions are held one dump at a time."""

    rows: dict[tuple[str, str], Row] = dataclasses.field(default_factory=dict)  # By origin and key.
    graded: set[str] = dataclasses.field(default_factory=set)  # The origins of rows with an environment's grade.
    longest_response: int = 1

    def add(self, path: Path) -> None:
        for row, session in map(_unscored, restore(path).sessions):
            self.rows[row.origin, row.key] = row
            self.longest_response = max(self.longest_response, len(session.final.response_ids))
            if session.grade is not None:
                self.graded.add(row.origin)


def rescore(target: Dumps, config: Config, stop: Stop, lodging: Lodging, on_done: Callable[[int], None]) -> None:
    """`on_done` gets each step once its new dump is written."""
    contents = _Contents()
    for step in target.steps:
        contents.add(target.files[step])
    trainer = config.trainer
    code = UserCode.given()
    with in_a_run(config, code), contextlib.ExitStack() as stack:
        scorer = _start_scorer(config, contents, code, stop, lodging, stack)
        supervisor = Supervisor(stack.enter_context(event_loop()))
        failures = FailureWatch(scorer.config)
        dumps = trainer.dump_folders["validation"]
        dumps.mkdir(exist_ok=True)
        metrics = MetricsFile(trainer.run_folder, shareable_settings(config), 0, True, {"validation": dumps})
        for step in sorted(target.steps):
            logger.info("Scoring %s again.", target.files[step])
            log = StepLog(step)
            with log.timed("testing"):
                dump = restore(target.files[step])
                moment = Moment(step, validating=True, has_token_ids=dump.has_token_ids)
                sessions = supervisor.run(scorer.score_groups(_groups(dump.sessions), moment))
            failures.check_scores(sessions)
            write_atomically(dumps / f"{step}.jsonl", _lines(target.files[step], sessions))
            image_files.copy_for(dumps / f"{step}.jsonl", target.files[step].parent)
            log.add(validation_metrics(sessions))
            metrics.log(log, [])
            on_done(step)


def _start_scorer(
    config: Config, contents: _Contents, code: UserCode, stop: Stop, lodging: Lodging, stack: contextlib.ExitStack
) -> SessionScorer:
    rows = list(contents.rows.values())
    plan = RewardPlan.of(config.reward, [], rows, may_score_itself=lambda row: row.origin in contents.graded)
    size_models(plan, rows, contents.longest_response)
    start_ray(config, stop, lodging, stack)
    pack_files(config, code)
    scorers = ScorerPool(config.reward, plan.functions, Sites(code=code))
    scorers.prepare()
    check_models_are_used(plan, scorers)
    check_functions(plan, scorers.traits, rows)
    _refuse_readers_of_environments(plan, scorers.traits)
    replicas = {}
    continues_prompt = False
    if plan.models:
        policy = config.actor_rollout_ref
        roles = [role for role in roles_of(config) if role.name in plan.models]
        pools = Pools(config.trainer, roles, policy.nccl_timeout, stack, lodging)
        pools.connect()
        replicas = start_reward_models(roles, plan.models, pools.of, config.trainer.run_folder, stack)
        continues_prompt = bool(policy.model.path) and load_tokenizer(policy.model).chat_template is None
    rewards = Rewards(plan, scorers, replicas, continues_prompt)
    info = added_info(config.reward, config.trainer.experiment_name)
    return SessionScorer(rewards, config.actor_rollout_ref.rollout.agent, info)


def _refuse_readers_of_environments(plan: RewardPlan, traits: Mapping[str, Traits]) -> None:
    for component in plan.function_components:
        signature = traits[component.key("function")].signature
        if signature.asks_for("environment") or signature.asks_for("environments"):
            raise LockstepError(
                f"A dump holds no environment, and {component.title} asks for it. "
                "Evaluate the run itself with that reward, without --rescore."
            )


def _groups(sessions: Sequence[ScoredSession]) -> list[list[tuple[Row, Session]]]:
    by_prompt = itertools.groupby(sessions, lambda scored: scored.session.id.uid)
    return [list(map(_unscored, group)) for _, group in by_prompt]


def _unscored(scored: ScoredSession) -> tuple[Row, Session]:
    """A file's own scorer, and an agent's own score with its extras, would come before the new reward."""
    session = scored.session
    if session.score is not None:
        metadata = {name: value for name, value in session.metadata.items() if name != "reward_extra_info"}
        session = dataclasses.replace(session, score=None, metadata=metadata)
    return dataclasses.replace(scored.row, scorer=None), session


def _lines(old_dump: Path, sessions: Sequence[ScoredSession]) -> Iterator[str]:
    old_lines = read_sessions(old_dump)
    gaps = null_extras(sessions)
    for scored in sessions:
        score = dataclasses.replace(scored.score, extras={**gaps, **scored.score.extras})
        for line in old_lines[scored.session.id]:
            yield json.dumps(rescored(line, score), ensure_ascii=False) + "\n"

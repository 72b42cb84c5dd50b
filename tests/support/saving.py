"""Saving, without the rest of a run."""

import numpy as np
import transformers

from configs.roles import roles_of
from configs.secrets import shareable_settings
from tests.support.in_process import InProcess, start_roles
from tests.support.models import tiny_tokenizer
from tests.support.objectives import policy_sum, update_in_one_pass, value_sum
from tests.support.sessions import config_with
from trainer.checkpoints.exports.companions import Companions
from trainer.checkpoints.identity.architectures import architectures_of
from trainer.checkpoints.identity.origin import RunOrigin
from trainer.checkpoints.manifest import Progress
from trainer.checkpoints.resume import Identity, models_of
from trainer.checkpoints.saving import Saver
from trainer.data.stream import DataPosition
from trainer.learning.learner import LearnerState
from trainer.preflight.start import start_of
from workers.tokens.batch import TokenBatch
from workers.training.snapshot import Snapshot, write_indexes

BATCH = TokenBatch.of([[2, 7]], [[5, 6, 9]], [[1, 1, 1]], [0])


def identity_with(config, architectures=None, code=None):
    origin = RunOrigin(models_of(roles_of(config)), [])
    return Identity(shareable_settings(config), architectures or {}, origin, code or {})


def saver_with(config, tokenizer, architectures=None):
    policy = config.actor_rollout_ref
    companions = Companions(policy.model, policy.rollout, config.data.apply_chat_template_kwargs, tokenizer)
    return Saver(config.trainer, start_of(config), identity_with(config, architectures), companions)


def save_role(role, folder, export_weights):
    role.export(folder, export_weights)
    role.start_writing(folder).finish()
    role.rest()


def save_shard(shard, folder, contents):
    write_indexes([Snapshot(shard.device, shard, folder, contents, 1).write()])


class Run:
    def __init__(self, root, model, device, settings):
        self.root, self.settings = root, {"model.path": model, "trainer.default_local_dir": root, **settings}
        self.config = config_with(self.settings)
        self.roles = start_roles(self.config, InProcess(device))
        own = transformers.AutoConfig.from_pretrained(model)
        self.architectures = architectures_of(roles_of(self.config), dict.fromkeys(self.roles.trained, own))
        self.saver = saver_with(self.config, tiny_tokenizer(), self.architectures)

    def update(self):
        prepared = {
            "actor": policy_sum(BATCH, self.config.actor_rollout_ref.actor, np.ones(3)),
            "critic": value_sum(BATCH, self.config.critic, np.ones(3), -np.ones(3) * 4),
        }
        for name, role in self.roles.trained.items():
            update_in_one_pass(role.shards.shard, prepared[name], 0.01)

    def begin_save(self, step, **options):
        self.update()
        state = LearnerState(0.7, {"actor": step - 1, "critic": step})
        progress = Progress(step, DataPosition(1, 6), state, {"a": 1.5})
        self.saver.save(progress, self.roles, True, **options)
        return progress

    def save(self, *steps, **options):
        for step in steps:
            self.begin_save(step, **options)
        self.saver.wait()
        return self.root / f"global_step_{steps[-1]}"

    def start(self, **changes):
        return start_of(config_with(self.settings | changes))

    def steps_with(self, role):
        return sorted(int(path.parent.name[12:]) for path in self.root.glob(f"global_step_*/{role}"))

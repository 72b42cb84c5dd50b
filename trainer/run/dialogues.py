"""Starts the batch source of supervised training."""

from trainer.collection.dialogues import DialogueSource
from trainer.run.attempt import Attempt
from trainer.run.shipping import pack_files
from workers.roles.roster import Roles


def start_dialogues(attempt: Attempt) -> tuple[DialogueSource, Roles]:
    config = attempt.run.config
    inputs = attempt.run.inputs
    pack_files(config, inputs.code)
    attempt.begin()
    return DialogueSource(attempt.prompts, config.data.train_batch_size, inputs.val_rows), attempt.load_roles()

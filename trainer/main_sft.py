"""Lockstep: supervised fine-tuning on dialogues.

python -m trainer.main_sft actor_rollout_ref.model.path=MODEL data.train_files=FILE [key=value ...]

It takes the keys below wherever they mean the same as in RL, and the spellings of verl's SFT trainer. These have
other defaults: data.train_batch_size 256, the learning rate 1e-5, trainer.total_epochs 4, trainer.experiment_name sft.
"""

from trainer.run.command import Command

COMMAND = Command("trainer.main_sft", __doc__, implied=("trainer.supervised=true",))
main = COMMAND.main

if __name__ == "__main__":
    COMMAND.run_as_program()

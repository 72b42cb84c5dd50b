"""Lockstep: synchronous PPO and GRPO for language models.

python -m trainer.main_ppo_sync actor_rollout_ref.model.path=MODEL data.train_files=FILE [key=value ...]
"""

from trainer.run.command import Command

COMMAND = Command("trainer.main_ppo_sync", __doc__)
main = COMMAND.main

if __name__ == "__main__":
    COMMAND.run_as_program()

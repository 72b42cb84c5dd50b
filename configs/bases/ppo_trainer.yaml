# Empty, so that what a user has set can be told from the defaults, which are laid underneath afterwards.
# They are in ../ppo_trainer.yaml.
{}

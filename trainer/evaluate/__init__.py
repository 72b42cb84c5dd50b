"""`python -m trainer.evaluate`: figures with intervals for models, saved steps and dumps, and their comparison."""

"""`python -m trainer.doctor`: checks that this machine, or a cluster, can train.

The command's own process imports neither torch nor Ray. Only the checks do, each in a process of its own.
"""

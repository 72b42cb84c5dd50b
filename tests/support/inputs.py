"""Reads a run's inputs without the run."""

from configs.user_code import UserCode
from trainer.preflight.inputs import load_inputs


def inputs_with(config):
    with UserCode.given().in_use() as code:
        return load_inputs(config, code)

"""Runs `trainer.evaluate` in this process, on warm workers, and reads what it left."""

from tests.support import command
from trainer.evaluate.__main__ import main
from trainer.tracking.evaluations import Evaluation


def evaluate(folder, *words, settings=None, check=True):
    return command.run_warm(folder, settings or {}, *words, check=check, main=main)


def figures(folder):
    """By step, and then by source, variable and statistic."""
    by_step = {}
    for step in Evaluation.read(folder).steps:
        by_step[step.step] = {f"{each.source}/{each.variable}/{each.statistic}": each for each in step.figures}
    return by_step


def outputs(dump):
    return [(line["uid"], line["output"], line["score"]) for line in command.read_lines(dump)]

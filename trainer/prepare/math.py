"""MATH (Hendrycks et al. 2021, MIT licence), with the prompts that verl gives it."""

from reward.verifiers.extraction import last_boxed
from trainer.prepare.published import Published


def _in_box(worked: str) -> str | None:
    """An empty box means that there are none of what was asked for."""
    boxed = last_boxed(worked)
    return "0" if boxed == "" else boxed


INSTRUCTION = r"Let's think step by step and output the final answer within \boxed{}."
make = Published("DigitalLearningGmbH/MATH-lighteval", ("problem", "solution"), INSTRUCTION, _in_box).make

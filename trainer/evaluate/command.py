"""Evaluates each target, and then compares their steps and the targets."""

import contextlib
from collections.abc import Iterable, Sequence

from configs.errors import LockstepError
from configs.schema import Config
from configs.user_text import printable
from trainer.evaluate.arguments import Arguments
from trainer.evaluate.comparing import NothingInCommon
from trainer.evaluate.generating import check_base_model, check_together, generate
from trainer.evaluate.record import Record
from trainer.evaluate.rescoring import rescore
from trainer.evaluate.settings import config_to_generate, config_to_rescore, refuse_idle_keys, writing_to
from trainer.evaluate.tables import comparison_lines, evaluation_lines
from trainer.evaluate.targets import Dumps, Target, Weights, targets_of
from trainer.run.entry import warm_lodging
from trainer.run.stopping import Stop


def evaluate(arguments: Arguments, stop: Stop) -> None:
    refuse_idle_keys(arguments)
    targets = targets_of(arguments.targets, arguments.steps)
    _refuse_idle_options(targets, arguments)
    configs = [_config_of(target, targets, arguments) for target in targets]
    played = [(target, config) for target, config in zip(targets, configs, strict=True) if config]
    if len(played) > 1 and not arguments.rescore:
        check_together({target.name: config for target, config in played})
    records = []
    with contextlib.ExitStack() as stack:
        with warm_lodging() as lodging:
            for target, config in zip(targets, configs, strict=True):
                record = Record(target, config, arguments.output, arguments.k)
                stack.callback(record.close)
                records.append(record)
                if isinstance(target, Weights) and config:
                    generate(target, writing_to(record.folder, config), stop, lodging, record.add_new_dump)
                elif isinstance(target, Dumps) and config:
                    rescore(target, writing_to(record.folder, config), stop, lodging, record.add_new_dump)
                elif isinstance(target, Dumps):
                    record.add_saved_dumps(target)
        for record in records:
            _print(evaluation_lines(record.evaluation, arguments.k))
        for record in records:
            _compare_steps(record, arguments.k)
        for record in records[1:]:
            _compare_targets(records[0], record, arguments.k)
        _print([""])


def _refuse_idle_options(targets: Sequence[Target], arguments: Arguments) -> None:
    generated = [target for target in targets if isinstance(target, Weights)]
    if generated and arguments.rescore:
        raise LockstepError(
            f"--rescore takes saved dumps, and {generated[0].name} is a run or a model. "
            "Name an evaluation, such as RUN/evaluations/1, a folder of dumps, or one of its files."
        )
    if generated:
        return
    if arguments.data or arguments.samples or arguments.temperature is not None:
        raise LockstepError("--data, --samples and --temperature are for generating, but only dumps were named.")
    if arguments.has_settings and not arguments.rescore:
        raise LockstepError("No setting acts on dumps that are only read. To score them again, add --rescore.")


def _config_of(target: Target, targets: Sequence[Target], arguments: Arguments) -> Config | None:
    if isinstance(target, Dumps):
        return config_to_rescore(target, arguments) if arguments.rescore else None
    lent = next((other.settings for other in targets if other.settings), None)
    config = config_to_generate(target, lent, arguments)
    check_base_model(target, config)
    return config


def _compare_steps(record: Record, sizes: Sequence[int]) -> None:
    """Each with the first."""
    first, *others = record.target.steps
    for step in others:
        try:
            comparison = record.add_comparison(record.side(first), record.side(step))
        except NothingInCommon:  # As with the dumps of training.
            _print([f"\nSteps {first} and {step} have no scored prompt in common, and are not compared."])
        else:
            _print(comparison_lines(comparison, record.folder, sizes, lists_prompts=step == others[-1]))


def _compare_targets(first: Record, other: Record, sizes: Sequence[int]) -> None:
    """By their last steps. Both reports get it."""
    before, after = (record.side(record.target.steps[-1]) for record in (first, other))
    first.add_comparison(before, after)
    _print(comparison_lines(other.add_comparison(before, after), other.folder, sizes, lists_prompts=True))


def _print(lines: Iterable[str]) -> None:
    print(printable("\n".join(lines)), flush=True)

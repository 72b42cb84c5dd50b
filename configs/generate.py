"""Writes `ppo_trainer.yaml` from the schema: `python -m configs.generate`."""

import json
import textwrap
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from configs.schema import DERIVED_DEFAULTS, Config
from configs.schema.setting import keys_of, target_of

DEFAULTS_FILE = Path(__file__).with_name("ppo_trainer.yaml")


def render_defaults() -> str:
    header = "# Every key and its default. Generated from configs/schema by `python -m configs.generate`."
    return "\n".join([header, *_section_lines(Config(), path="", indent="")]) + "\n"


def _section_lines(section: Any, path: str, indent: str) -> Iterator[str]:
    yield f"{indent}_target_: {target_of(section)}"
    for key in keys_of(section, path):
        if key.is_section:
            yield f"\n{indent}{key.name}:"
            yield from _section_lines(key.default, key.path, indent + "  ")
            continue
        doc = key.about.doc
        if typing.get_origin(key.type) is Literal:
            doc += f" [{', '.join(typing.get_args(key.type))}]"
        yield from textwrap.wrap(doc, 120, initial_indent=f"{indent}# ", subsequent_indent=f"{indent}# ")
        yield f"{indent}{key.name}: {DERIVED_DEFAULTS.get(key.path) or json.dumps(key.default)}"


if __name__ == "__main__":
    DEFAULTS_FILE.write_text(render_defaults())

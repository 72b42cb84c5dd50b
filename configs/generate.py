"""Writes `ppo_trainer.yaml` and the manual's pages of keys: `python -m configs.generate`."""

import dataclasses
import html
import json
import textwrap
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from configs.schema import DERIVED_DEFAULTS, Config
from configs.schema.setting import Key, keys_of, target_of, walk
from configs.sections import TEACHERS
from configs.verl.page import render_page

DEFAULTS_FILE = Path(__file__).with_name("ppo_trainer.yaml")
_ORIGIN = "Generated from configs/schema by `python -m configs.generate`."
_INTRODUCTION = """\
A key's full name is its section and its name, as in `data.train_files`. Square brackets list the values that it may
have. [Configuration](configuration.md) says how to set keys."""


def render_defaults() -> str:
    header = f"# Every key and its default. {_ORIGIN}"
    return "\n".join([header, *_section_lines(Config(), path="", indent="")]) + "\n"


def _section_lines(section: Any, path: str, indent: str) -> Iterator[str]:
    yield f"{indent}_target_: {target_of(section)}"
    for key in keys_of(section, path):
        if key.is_section:
            yield f"\n{indent}{key.name}:"
            yield from _section_lines(key.default, key.path, indent + "  ")
            continue
        yield from textwrap.wrap(_meaning(key), 120, initial_indent=f"{indent}# ", subsequent_indent=f"{indent}# ")
        yield f"{indent}{key.name}: {_default(key)}"


def render_reference() -> str:
    lines = ["# Key reference", "", f"<!-- {_ORIGIN} -->", "", _INTRODUCTION]
    for section in walk(Config()):
        if section.path == TEACHERS:
            section = dataclasses.replace(section, path=f"{TEACHERS}.NAME", default=section.entry_section)
        elif not section.is_section:
            continue
        leaves = [key for key in keys_of(section.default, section.path) if not key.is_section]
        if leaves:
            lines += ["", f"## {section.path}", "", "| Key | Default | Meaning |", "|---|---|---|"]
        for key in leaves:
            lines.append(f"| `{key.name}` | `{_default(key)}` | {html.escape(_meaning(key), quote=False)} |")
    return "\n".join(lines) + "\n"


def generated_files() -> dict[Path, str]:
    docs = Path(__file__).parents[1] / "docs/reference"
    return {
        DEFAULTS_FILE: render_defaults(),
        docs / "keys.md": render_reference(),
        docs / "verl-keys.md": render_page(),
    }


def _meaning(key: Key) -> str:
    choices = [kind for kind in (key.type, *typing.get_args(key.type)) if typing.get_origin(kind) is Literal]
    return key.about.doc + "".join(f" [{', '.join(typing.get_args(kind))}]" for kind in choices)


def _default(key: Key) -> str:
    return DERIVED_DEFAULTS.get(key.path) or json.dumps(key.default)


if __name__ == "__main__":
    for path, text in generated_files().items():
        path.write_text(text)

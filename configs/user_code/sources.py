"""Finds the user's files that a file imports, without running any."""

import ast
import hashlib
import importlib.util
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from configs.user_code.ownership import OUR_NAMES, is_users, places_of, top_level


@dataclass(frozen=True)
class Source:
    path: Path
    folder: Path  # Its module's name starts here.

    @property
    def top_level(self) -> str:
        return self.path.relative_to(self.folder).parts[0].removesuffix(".py")

    def digest(self) -> str:
        """Comments and layout do not count."""
        return hashlib.sha256(ast.unparse(self._tree()).encode()).hexdigest()[:16]

    def imported_names(self) -> Iterator[str]:
        """Every dotted name that may be a module."""
        package = self.path.relative_to(self.folder).parent.parts
        for node in ast.walk(self._tree()):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                parts = list(package[: len(package) - node.level + 1]) if node.level else []
                if node.module:
                    parts.append(node.module)
                yield from (".".join([*parts, alias.name]) for alias in node.names)

    def _tree(self) -> ast.Module:
        """Empty if it cannot be read. The import says what is wrong, and gives the warnings."""
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.parse(self.path.read_bytes())
        except (OSError, SyntaxError, ValueError):
            return ast.Module([], [])


def sources_of_module(name: str, folder: Path) -> list[Source]:
    """The files in the folder that importing this dotted name runs: its packages', and its own."""
    if top_level(name) in OUR_NAMES:
        return []
    candidates = []
    place = folder
    for part in name.split("."):
        candidates += [place / part / "__init__.py", place / f"{part}.py"]
        place /= part
    return [Source(path, folder) for path in candidates if path.is_file()]


def sources_of_package(name: str) -> list[Source]:
    """The same for a name that is looked for on `sys.path`. An installed package has none."""
    try:
        spec = importlib.util.find_spec(top_level(name))
    except (ImportError, ValueError):
        return []
    if spec is None:
        return []
    found = []
    for place in places_of(spec):
        if is_users(place):
            found += sources_of_module(name, Path(place).parent)
    return found


def with_their_imports(sources: Sequence[Source], working_folder: Path) -> list[Source]:
    """They, and all that they lead to in their own folders and in the working folder."""
    found = {source.path: source for source in sources}
    unread = list(sources)
    while unread:
        source = unread.pop()
        for name in source.imported_names():
            for imported in sources_of_module(name, source.folder) or sources_of_module(name, working_folder):
                if imported.path not in found:
                    found[imported.path] = imported
                    unread.append(imported)
    return list(found.values())

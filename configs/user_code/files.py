"""Takes the user's Python files to the nodes that lack them."""

import dataclasses
import os
import sys
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from configs.errors import LockstepError
from configs.user_code.ownership import OUR_PACKAGES, file_of, is_users

_MAX_BYTES = 64 * 2**20
_ROOT = Path("/")


@dataclass(frozen=True)
class UserFiles:
    """The driver's view of its disk, and the files that travel with it."""

    working_folder: Path = field(default_factory=Path.cwd)
    home: Path = field(default_factory=Path.home)
    contents: Mapping[Path, bytes] = field(default_factory=dict)
    root: Path = _ROOT  # Where the driver's / is in this process.

    def packed(self, beside: Iterable[str], others: Iterable[str] = ()) -> "UserFiles":
        """With the modules and packages beside each file, what was imported from the working folder, and `others`."""
        named = [self._on_the_driver(location) for location in beside]
        modules = set(self._imported_from_working_folder())
        for file in named:
            modules.update(_python_files(file.parent))
        paths = {path for path in modules if not any(map(path.is_relative_to, OUR_PACKAGES))}
        if sum(path.stat().st_size for path in paths) > _MAX_BYTES:
            raise LockstepError(
                f"The Python files beside {', '.join(map(str, named))} are over {_MAX_BYTES // 2**20} MB, too much to "
                "send to every node. Move yours to a folder of their own."
            )
        paths.update(self._on_the_driver(location) for location in others)
        return dataclasses.replace(self, contents={path: path.read_bytes() for path in sorted(paths)})

    def unpacked(self, scratch: Path) -> "UserFiles":
        """Where the same files are in the same places, as on a shared disk, they are used as they are."""
        if all(path.is_file() and path.read_bytes() == content for path, content in self.contents.items()):
            return self
        root = Path(tempfile.mkdtemp(prefix="user-files-", dir=scratch))
        for path, content in self.contents.items():
            copy = root / path.relative_to(_ROOT)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)
        return dataclasses.replace(self, root=root)

    def locate(self, location: str | Path) -> Path:
        """Where a path of the driver's is in this process."""
        if self.root == _ROOT:
            return self._absolute(location).resolve()
        return (self.root / self._on_the_driver(location).relative_to(_ROOT)).resolve()

    def _absolute(self, location: str | Path) -> Path:
        text = str(location).removeprefix("file://")
        if text.startswith("~/"):
            return self.home / text.removeprefix("~/")
        return self.working_folder / Path(text).expanduser()

    def _on_the_driver(self, location: str | Path) -> Path:
        """Without following links, which only the driver could do."""
        return Path(os.path.normpath(self._absolute(location)))

    def _imported_from_working_folder(self) -> Iterable[Path]:
        for module in list(sys.modules.values()):
            path = Path(file_of(module) or "")
            if path.suffix == ".py" and path.is_relative_to(self.working_folder) and is_users(path) and path.is_file():
                yield path


def _python_files(folder: Path) -> list[Path]:
    files = list(folder.glob("*.py"))
    for marker in folder.glob("*/__init__.py"):
        files += marker.parent.rglob("*.py")
    return [file for file in files if file.is_file()]

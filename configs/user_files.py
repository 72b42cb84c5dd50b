"""Takes the user's Python files to the nodes that lack them."""

import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from configs.errors import LockstepError

_MAX_BYTES = 64 * 2**20
OUR_PACKAGES = [Path(__file__).parents[1] / name for name in ("configs", "reward", "rollout", "trainer", "workers")]
_installed: list[tuple["UserFiles", Path]] = []


@dataclass(frozen=True)
class UserFiles:
    """As the driver sees them."""

    working_folder: Path
    home: Path
    files: dict[Path, bytes]

    @classmethod
    def gather(cls, named: Iterable[str | None]) -> "UserFiles":
        """The modules and packages beside each named file, and what was imported from the working folder."""
        locations = [each.removeprefix("file://") for each in named if each and not each.startswith("pkg://")]
        paths = {
            file
            for each in locations
            for file in _python_files(Path(os.path.normpath(Path(each).expanduser().absolute())).parent)
        }
        imported = [
            Path(file)
            for module in list(sys.modules.values())
            if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str)
        ]
        for file in (each for each in imported if each.is_relative_to(Path.cwd()) and each.suffix == ".py"):
            if "site-packages" not in file.parts and file.is_file():
                paths.add(file)
        paths = {path for path in paths if not any(map(path.is_relative_to, OUR_PACKAGES))}
        if sum(path.stat().st_size for path in paths) > _MAX_BYTES:
            raise LockstepError(
                f"The Python files beside {', '.join(locations)} are over {_MAX_BYTES // 2**20} MB, too much to send "
                "to every node. Move yours to a folder of their own."
            )
        return cls(Path.cwd(), Path.home(), {path: path.read_bytes() for path in sorted(paths)})

    def install(self, scratch: Path) -> None:
        """Where the same files are in the same places, as on a shared disk, they are used as they are."""
        is_here = all(path.is_file() and path.read_bytes() == content for path, content in self.files.items())
        root = Path("/") if is_here else scratch / f"user-files-{os.getpid()}"
        for path, content in {} if is_here else self.files.items():
            (copy := root / path.relative_to("/")).parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)
        _installed[:] = [(self, root)]
        sys.path.append(str(locate(".")))


def locate(location: str | Path) -> Path:
    """Where a path of the driver's is in this process."""
    if not _installed:
        return Path(location).expanduser().resolve()
    [(files, root)], text = _installed, str(location)
    original = files.home / text[2:] if text.startswith("~/") else files.working_folder / text
    return (root / Path(os.path.normpath(original)).relative_to("/")).resolve()


def _python_files(folder: Path) -> list[Path]:
    packages = [init.parent for init in folder.glob("*/__init__.py")]
    return [
        file for file in [*folder.glob("*.py"), *(f for each in packages for f in each.rglob("*.py"))] if file.is_file()
    ]

"""Imports the user's modules as they are on the disk now, and forgets them when the run ends."""

import importlib
import importlib.util
import sys
import zlib
from collections.abc import Iterable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from configs.user_code.ownership import OUR_NAMES, compiled_packages, is_users, place_of, places_of, top_level
from configs.user_code.sources import Source


class _FromSource(SourceFileLoader):
    """A .pyc file passes for current if the source has the same size and was written in the same second."""

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)


class UserModules:
    """What one run does to `sys.path` and `sys.modules`. From its first import on, it is an import finder."""

    def __init__(self) -> None:
        self._path_before = list(sys.path)
        self._modules_before = set(sys.modules)
        self._folders: set[Path] = set()
        self._packages: set[str] = set()  # The top-level names that the run owns.
        self._hidden: dict[str, ModuleType] = {}

    def search(self, folder: Path) -> None:
        """Makes the folder's modules importable, and the run's."""
        if self not in sys.meta_path:
            # After hooks that are meant to win, and before an enclosing run's.
            ordinary = [each for each in sys.meta_path if each is PathFinder or isinstance(each, UserModules)]
            sys.meta_path.insert(sys.meta_path.index(ordinary[0]), self)
            importlib.invalidate_caches()
        self._folders.add(folder)
        if str(folder) not in sys.path:
            sys.path.append(str(folder))

    def own(self, module_name: str) -> None:
        """What the run imports of this module's package is forgotten at its end, even if it is installed."""
        if top_level(module_name) not in OUR_NAMES:
            self._packages.add(top_level(module_name))

    def set_aside_earlier_imports(self, sources: Iterable[Source]) -> None:
        """The caller may have imported these files before they were last edited. It gets its modules back."""
        for source in sources:
            package = source.top_level
            if package in self._packages or package in OUR_NAMES:
                continue
            if not _is_imported_from(source.folder, package) or package in compiled_packages():
                continue
            self.own(package)
            for name in [name for name in sys.modules if top_level(name) == package]:
                self._hidden[name] = sys.modules.pop(name)
                self._modules_before.discard(name)

    def import_file(self, path: Path) -> ModuleType:
        # Under its own name where that is free, so that its siblings and its spawned processes find the same module.
        found = importlib.util.find_spec(path.stem) if path.stem.isidentifier() else None
        if found and found.origin and Path(found.origin).resolve() == path:
            return importlib.import_module(path.stem)
        name = f"lockstep_user_{zlib.crc32(bytes(path)):x}"
        spec = importlib.util.spec_from_file_location(name, path, loader=_FromSource(name, str(path)))
        assert spec and spec.loader
        module = importlib.util.module_from_spec(spec)
        self.own(name)
        sys.modules[name] = module
        spec.loader.exec_module(module)
        return module

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        is_submodule = path is not None
        if is_submodule and top_level(name) not in self._packages:
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec is None:
            return None
        if not is_submodule and self._is_in_a_users_folder(spec):
            self.own(name)
        if top_level(name) in self._packages and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _FromSource(name, spec.loader.path)
        return spec

    def forget(self) -> None:
        if self not in sys.meta_path:
            return
        sys.meta_path.remove(self)
        # What a library has added for its own sake stays.
        sys.path[:] = [entry for entry in sys.path if entry in self._path_before or not is_users(entry)]
        packages = self._packages - compiled_packages()
        for name in sys.modules.keys() - self._modules_before:
            if top_level(name) in packages:
                _forget_module(name, self._modules_before)
        sys.modules.update(self._hidden)

    def _is_in_a_users_folder(self, spec: ModuleSpec) -> bool:
        """One that the settings led to, or that the user's code has put on `sys.path`."""
        added = {Path(entry).resolve() for entry in sys.path if entry not in self._path_before}
        folders = self._folders | added
        return any(is_users(place) and Path(place).parent.resolve() in folders for place in places_of(spec))


def _is_imported_from(folder: Path, package: str) -> bool:
    place = place_of(sys.modules[package]) if sys.modules.get(package) else None
    own_places = (folder / f"{package}.py", folder / package / "__init__.py", folder / package)
    return package != "__main__" and place is not None and Path(place).resolve() in map(Path.resolve, own_places)


def _forget_module(name: str, staying: set[str]) -> None:
    del sys.modules[name]
    parent, _, attribute = name.rpartition(".")
    if parent in staying:  # `from parent import attribute` would still find it there.
        vars(sys.modules[parent]).pop(attribute, None)

"""What is asked of the run's storage before any model loads."""

import errno
import os
from pathlib import Path

import pytest

from configs.errors import LockstepError
from trainer.preflight.cluster import check_folder_renames, check_shared_folder


def test_a_disk_passes_and_keeps_no_trace(tmp_path):
    check_folder_renames(tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_a_mount_that_renames_only_empty_folders_is_refused_at_the_start(tmp_path, monkeypatch):
    def rename_as_gcsfuse(source, target):
        if any(path.is_file() for path in source.rglob("*")):
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        source.replace(target)

    monkeypatch.setattr(Path, "rename", rename_as_gcsfuse)
    with pytest.raises(LockstepError, match=r"trainer.default_local_dir: .* cannot be renamed .* Choose a disk"):
        check_shared_folder(tmp_path, None, saves=True, pools=None)
    assert list(tmp_path.iterdir()) == []
    check_shared_folder(tmp_path, None, saves=False, pools=None)


def test_a_folder_that_cannot_be_written_is_not_blamed_on_renaming(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(LockstepError, match=r"trainer\.default_local_dir: cannot write in"):
        check_folder_renames(tmp_path / "file")

"""Builds docker/Dockerfile with buildah, on a base from debootstrap. That takes no container engine and no registry."""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BASE = "localhost/base"
_DEBIAN = "bookworm"  # The release of the cpu flavor's own base.
_CERTIFICATES = "/run/host-certificates.pem"


class Buildah:
    """Its images and containers are all in `folder`."""

    def __init__(self, folder):
        if os.geteuid() or not all(map(shutil.which, ["buildah", "debootstrap"])):
            pytest.skip("needs root, buildah and debootstrap")
        self._folder = folder
        storage = [f"--root={folder}/images", f"--runroot={folder}/state", "--storage-driver=vfs"]
        self._command = ["buildah", *storage]

    def __call__(self, *words):
        environment = {**os.environ, "BUILDAH_ISOLATION": "chroot"}
        command = [*self._command, *map(str, words)]
        done = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        assert done.returncode == 0, (done.stdout[-3000:], done.stderr[-3000:])
        return done.stdout.strip()

    def make_base(self):
        files = self._folder / "debian"
        subprocess.run(["debootstrap", "--variant=minbase", _DEBIAN, files, *_hosts_mirror()], check=True)
        container = self("from", "scratch")
        self("add", container, files, "/")
        self("commit", "--rm", container, BASE)

    def build(self, flavor, *options):
        """Returns the image's name. pip finds packages where this host's pip does."""
        pip = _hosts_pip_settings()
        arguments = {"FLAVOR": flavor, "BASE_IMAGE": BASE}
        folders = [link for link in pip.get("find-links", "").split() if Path(link).is_dir()]
        if any(list(Path(folder).glob("torch-*+cpu-*.whl")) for folder in folders):
            arguments["TORCH_INDEX"] = f"file://{folders[0]}"
        mounts = {folder: folder for folder in folders}
        if "cert" in pip:
            mounts[pip["cert"]] = _CERTIFICATES
            pip["cert"] = _CERTIFICATES
        pip_file = self._folder / "pip.conf"
        pip_file.write_text("[global]\n" + "".join(f"{name} = {value}\n" for name, value in pip.items()))
        mounts[pip_file] = "/etc/pip.conf"
        self(
            "build",
            "--pull-never",
            f"--file={ROOT}/docker/Dockerfile",
            f"--tag=lockstep:{flavor}",
            *(f"--build-arg={name}={value}" for name, value in arguments.items()),
            *(f"--volume={source}:{target}:ro" for source, target in mounts.items()),
            *options,
            ROOT,
        )
        return f"localhost/lockstep:{flavor}"


def _hosts_mirror():
    """None on another system than that Debian, where debootstrap then takes its default."""
    query = ["apt-get", "indextargets", "--no-release-info", "--format=$(REPO_URI)", f"Release: {_DEBIAN}"]
    return subprocess.run(query, capture_output=True, text=True).stdout.split()[:1]


def _hosts_pip_settings():
    listed = subprocess.run([sys.executable, "-m", "pip", "config", "list"], capture_output=True, text=True, check=True)
    every = dict(line.split("=", 1) for line in listed.stdout.splitlines())
    settings = {}
    for section in ("global", "install", ":env:"):  # The last wins.
        for name in ("cert", "find-links", "index-url"):
            if value := every.get(f"{section}.{name}"):
                settings[name] = " ".join(ast.literal_eval(value).split())
    return settings

"""A server on loopback with the routes of the Hugging Face Hub that `datasets` uses to read a data set."""

import contextlib
import hashlib
import json
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock
from urllib.parse import parse_qs, unquote, urlsplit

_ROUTE = re.compile(r"(?:/api)?/datasets/([^/]+/[^/]+)(?:/(resolve|revision|tree|paths-info)/([^/]+))?/?(.*)")


class Hub:
    def __init__(self):
        self.url = None
        self.revisions = {}  # A commit and its files, by the data set's id and a revision's name.

    def publish(self, name, folder, branch="main"):
        paths = sorted(filter(Path.is_file, Path(folder).rglob("*")))
        files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        commit = _digest(b"".join(files.values()))
        self.revisions[name, branch] = self.revisions[name, commit] = (commit, files)
        return commit

    def answer(self, url, body):
        """The status, the headers and the content."""
        route = _ROUTE.fullmatch(unquote(url.path))
        if not route or (route[1], "main") not in self.revisions:
            return _missing("Repo")
        name, verb, revision, path = route.groups()
        if (name, revision or "main") not in self.revisions:
            return _missing("Revision")
        commit, files = self.revisions[name, revision or "main"]
        entries = _entries(files)
        if verb == "resolve":
            if path not in files:
                return _missing("Entry")
            return 200, {"X-Repo-Commit": commit, "ETag": f'"{_digest(files[path])}"'}, files[path]
        if verb == "tree":
            if path and path not in entries:
                return _missing("Entry")
            is_recursive = "recursive=true" in url.query.lower()
            below = [each for each in entries if Path(path) in Path(each).parents]
            found = [entries[each] for each in below if is_recursive or Path(each).parent == Path(path)]
        elif verb == "paths-info":
            found = [entries[each] for each in parse_qs(body)["paths"] if each in entries]
        else:
            found = {"id": name, "sha": commit}
        return 200, {"Content-Type": "application/json"}, json.dumps(found).encode()


def _entries(files):
    entries = {}
    for path, content in files.items():
        entries[path] = {"type": "file", "path": path, "size": len(content), "oid": _digest(content)}
        for folder in map(str, Path(path).parents[:-1]):
            entries[folder] = {"type": "directory", "path": folder, "oid": _digest(folder.encode())}
    return entries


def _digest(content):
    return hashlib.sha1(content).hexdigest()


def _missing(kind):
    return 404, {"X-Error-Code": f"{kind}NotFound"}, b""


@contextlib.contextmanager
def serving():
    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
            status, headers, content = hub.answer(urlsplit(self.path), body)
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(content)}.items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(content)

        do_HEAD = do_POST = do_GET

        def log_message(self, *_): ...

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        hub.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield hub
        finally:
            server.shutdown()


@contextlib.contextmanager
def in_place_of_the_real_one(cache):
    """For this process. The libraries read their environment only at import, so their constants are replaced."""
    import datasets
    import huggingface_hub

    look_up = socket.getaddrinfo
    other_hosts = []

    def only_loopback(host, *args, **kwargs):
        if host != "127.0.0.1":
            other_hosts.append(host)
            raise socket.gaierror(f"{host} is not loopback")
        return look_up(host, *args, **kwargs)

    with (
        serving() as hub,
        mock.patch("socket.getaddrinfo", only_loopback),
        mock.patch.multiple(
            datasets.config,
            HF_ENDPOINT=hub.url,
            HF_HUB_OFFLINE=False,
            HF_DATASETS_CACHE=cache / "datasets",
            DOWNLOADED_DATASETS_PATH=cache / "downloads",
            HF_UPDATE_DOWNLOAD_COUNTS=False,  # This and the next are other hosts'.
            USE_PARQUET_EXPORT=False,
        ),
        mock.patch.multiple(
            huggingface_hub.constants,
            ENDPOINT=hub.url,
            HUGGINGFACE_CO_URL_TEMPLATE=hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            HF_HUB_OFFLINE=False,
            HF_HUB_CACHE=str(cache / "hub"),
            HF_HUB_DISABLE_IMPLICIT_TOKEN=True,
        ),
    ):
        yield hub
    assert not other_hosts

"""A stand-in for the Hugging Face Hub on loopback, and ports that behave like a lost network."""

import hashlib
import json
import re
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

_FILE = re.compile(r"(/datasets)?/(?P<repo>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<name>.+)")
_API = re.compile(
    r"/api/(models|datasets)/(?P<repo>[^/]+/[^/]+)"
    r"(/(?P<kind>revision|tree|paths-info)/(?P<revision>[^/]+)/?(?P<name>.*))?"
)


class MockHub(ThreadingHTTPServer):
    """Serves each folder of `repos` as a model and as a data set.

    `refusals` maps a repository to (status, code). The requests whose places in `requests` are
    among `busy_at` get a 429.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.refusals, self.requests, self.busy_at = {}, {}, [], ()
        self.commit = "a" * 40


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        form = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        path = unquote(urlsplit(self.path).path)
        hub, asked = self.server, _API.match(path) or _FILE.match(path)
        if asked is None:
            return self._send(404)
        hub.requests.append(f"{self.command} {path}")
        if len(hub.requests) - 1 in hub.busy_at:
            return self._send(429)
        repo = asked["repo"]
        if repo in hub.refusals or repo not in hub.repos:
            return self._send(*hub.refusals.get(repo, (401, "RepoNotFound")))
        if asked["revision"] not in (None, "main", hub.commit):
            return self._send(404, "RevisionNotFound")
        root = hub.repos[repo]
        place = root / (asked["name"] or "")
        if asked.re is _FILE and place.is_file():
            return self._send_file(place.read_bytes())
        if asked.re is _FILE or not place.is_dir():
            return self._send(404, "EntryNotFound")
        answer = {"id": repo, "sha": hub.commit}
        if asked["kind"] == "tree":
            listed = place.glob("**/*" if "recursive=true" in self.path.lower() else "*")
            answer = [_entry(root, each) for each in listed]
        elif asked["kind"] == "paths-info":
            answer = [_entry(root, root / name) for name in form["paths"] if (root / name).exists()]
        return self._send(200, body=json.dumps(answer).encode())

    do_HEAD = do_POST = do_GET

    def _send_file(self, content):
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if span is None:
            return self._send(200, body=content)
        return self._send(206, body=content[int(span[1]) : int(span[2]) + 1])

    def _send(self, status, code="", body=b""):
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", self.server.commit)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", len(body))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _entry(root, path):
    name, kind = path.relative_to(root).as_posix(), "file" if path.is_file() else "directory"
    return {"type": kind, "path": name, "size": path.stat().st_size, "oid": name}


@contextmanager
def serving():
    with MockHub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


@contextmanager
def dead_port(stalls):
    """The URL of a port that refuses connections, or that takes them and never answers."""
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if stalls:
            port.listen()
        yield f"http://127.0.0.1:{port.getsockname()[1]}"

"""A stand-in for the Hugging Face Hub on loopback, and ports that behave like a lost network."""

import hashlib
import json
import re
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_FILE = re.compile(r"/(?P<repo>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<name>.+)")
_API = re.compile(
    r"/api/models/(?P<repo>[^/]+/[^/?]+)(/(?P<kind>revision|tree)/(?P<revision>[^/?]+)(?P<name>[^?]*))?"
)


class MockHub(ThreadingHTTPServer):
    """Serves each folder of `repos` as a repository. `refusals` maps one to (status, code)."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.refusals, self.requests = {}, {}, []
        self.commit = "a" * 40


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, asked = self.server, _API.match(self.path) or _FILE.match(self.path)
        if asked is None:
            return self._send(404)
        hub.requests.append(f"{self.command} {self.path}")
        repo = asked["repo"]
        if repo in hub.refusals or repo not in hub.repos:
            return self._send(*hub.refusals.get(repo, (401, "RepoNotFound")))
        if asked["revision"] not in (None, "main", hub.commit):
            return self._send(404, "RevisionNotFound")
        files = {path.name: path for path in hub.repos[repo].iterdir()}
        if asked.re is _FILE and asked["name"] in files:
            return self._send(200, body=files[asked["name"]].read_bytes())
        if asked["name"]:
            return self._send(404, "EntryNotFound")
        answer = {"id": repo, "sha": hub.commit}
        if asked["kind"] == "tree":
            answer = [{"type": "file", "path": name, "size": 1, "oid": name} for name in files]
        return self._send(200, body=json.dumps(answer).encode())

    do_HEAD = do_GET

    def _send(self, status, code="", body=b""):
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", self.server.commit)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", len(body))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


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

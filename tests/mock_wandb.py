"""A stand-in for wandb's server on loopback, with just enough of it to start and end a run."""

import gzip
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class MockWandb(ThreadingHTTPServer):
    """The ids in `deleted` are refused as wandb refuses them. While `is_down`, uploads fail."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.deleted, self.is_down = set(), False
        self.asked_ids = []
        self.exit_codes = {}  # by the id of each run that has ended


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        if self.path.endswith("/file_stream"):
            return self._take_upload(json.loads(body))
        if self.path != "/graphql":
            return self._send(404, {})
        request = json.loads(body)
        if "upsertBucket" in request["query"]:
            return self._start_run(request["variables"])
        if "createRunFiles" in request["query"]:
            url = f"{self.server.url}/files"
            files = [{"name": name, "uploadUrl": url} for name in request["variables"]["files"]]
            answer = {"runID": "1", "uploadHeaders": [], "files": files}
            return self._send(200, {"data": {"createRunFiles": answer}})
        viewer = {"id": "1", "entity": "me", "username": "me", "teams": {"edges": []}}
        return self._send(200, {"data": {"viewer": viewer}})

    def do_PUT(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        return self._send(200, {})

    def _take_upload(self, upload):
        if self.server.is_down:
            return self._send(503, {})
        if upload.get("complete"):
            self.server.exit_codes[self.path.split("/")[-2]] = upload["exitcode"]
        return self._send(200, {})

    def _start_run(self, variables):
        run_id = variables.get("name")
        self.server.asked_ids.append(run_id)
        if run_id in self.server.deleted:
            message = f"run {run_id} was previously created and deleted; try a new run id"
            return self._send(409, {"errors": [{"message": message}]})
        project = {"id": "1", "name": "seqtool", "entity": {"id": "1", "name": "me"}}
        bucket = {"id": run_id, "name": run_id, "project": project}
        return self._send(200, {"data": {"upsertBucket": {"bucket": bucket, "inserted": True}}})

    def _send(self, status, content):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serving():
    with MockWandb() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()

"""`hf:` data from a Hub on loopback, to which someone pushes while the run is under way."""

import hashlib
import json
import re
import shutil
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pyarrow as pa
import pytest

from tests import models
from tests.data.readers.test_arrow_and_hub import saved
from tests.scale import cases
from tests.scale.launch import succeeds

OLD, NEW = "a" * 40, "b" * 40
RECORDS = {OLD: cases.documents(6, seed=0), NEW: cases.documents(6, seed=1)}
_FILE = re.compile(r"/datasets/acme/rows/resolve/(?P<revision>\w+)/(?P<name>.+)")
_API = re.compile(r"/api/datasets/acme/rows(/(?P<kind>[\w-]+)/(?P<revision>\w+)(?P<name>.*))?")


class Handler(BaseHTTPRequestHandler):
    """`main` moves to the new commit as soon as anyone has read a record."""

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = unquote(urlsplit(self.path).path)
        asked = _API.fullmatch(path) or _FILE.fullmatch(path)
        if asked is None:
            return self.send(404, OLD)
        commit = asked["revision"] if asked["revision"] in RECORDS else self.server.main
        rows = "".join(json.dumps(record) + "\n" for record in RECORDS[commit]).encode()
        if self.server.file == "train.parquet":
            table = pa.Table.from_pylist([record | {"notes": "x"} for record in RECORDS[commit]])
            rows = saved(table, "parquet")
        files = {"README.md": b"---\nlicense: mit\n---\n", self.server.file: rows}
        if asked.re is _FILE and asked["name"] in files:
            if asked["name"] == self.server.file:
                self.server.main = NEW
            if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                return self.send(206, commit, files[asked["name"]][int(span[1]) : int(span[2]) + 1])
            return self.send(200, commit, files[asked["name"]])
        if asked["name"]:
            return self.send(404, commit)
        listing = [
            {"type": "file", "path": name, "size": len(content), "oid": commit}
            for name, content in files.items()
        ]
        info = {"id": "acme/rows", "sha": commit}
        answer = listing if asked["kind"] in ("tree", "paths-info") else info
        return self.send(200, commit, json.dumps(answer).encode())

    do_HEAD = do_POST = do_GET

    def send(self, status, commit, body=b""):
        self.send_response(status)
        self.send_header("X-Error-Code", "EntryNotFound" if status == 404 else "")
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", len(body))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.main, server.file = OLD, "train.jsonl"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def use_hub(url, cache):
    from datasets import config
    from huggingface_hub import constants, hf_api

    constants.ENDPOINT = config.HF_ENDPOINT = hf_api.api.endpoint = url
    constants.HUGGINGFACE_CO_URL_TEMPLATE = url + "/{repo_id}/resolve/{revision}/{filename}"
    constants.HF_HUB_DISABLE_TELEMETRY = constants.HF_HUB_DISABLE_IMPLICIT_TOKEN = True
    constants.HF_HUB_OFFLINE = config.HF_HUB_OFFLINE = False
    constants.HF_HUB_CACHE, config.HF_DATASETS_CACHE = str(cache / "hub"), cache / "datasets"
    config.DOWNLOADED_DATASETS_PATH = cache / "downloads"
    config.USE_PARQUET_EXPORT = config.HF_UPDATE_DOWNLOAD_COUNTS = False  # on other hosts


@pytest.mark.parametrize(
    ("streaming", "kind"), [(True, "jsonl"), (False, "jsonl"), (True, "parquet")]
)
def test_all_ranks_and_passes_read_one_commit(hub, tmp_path, streaming, kind):
    hub.file = f"train.{kind}"
    model, out = models.tiny("llama"), tmp_path / "out"
    model.save_pretrained(tmp_path / "model")
    url = f"http://127.0.0.1:{hub.server_port}"
    own_caches = {rank: partial(use_hub, url, tmp_path / str(rank)) for rank in (0, 1)}
    settings = [f"model={tmp_path / 'model'}", f"output.dir={out}", f"data.streaming={streaming}"]
    succeeds(2, "score-logprobs", "+data=hf:acme/rows", *settings, faults=own_caches)
    assert hub.main == NEW
    cases.assert_plain_scores(out, model, RECORDS[OLD])
    assert cases.read_json(out / "run.json")["provenance"]["data"]["rows"]["revision"] == OLD


def test_training_resumes_on_its_commit_after_a_push(hub, tmp_path):
    models.tiny("llama").save_pretrained(tmp_path / "model")
    out, on_loopback = (
        tmp_path / "out",
        partial(use_hub, f"http://127.0.0.1:{hub.server_port}", tmp_path),
    )
    command = ["train", "+data=hf:acme/rows", f"model={tmp_path / 'model'}", f"output.dir={out}"]
    succeeds(1, *command, faults={0: on_loopback})
    shutil.rmtree(out / "model")
    assert hub.main == NEW
    assert "Resumed after step 1" in succeeds(1, *command, faults={0: on_loopback}).stderr
    assert cases.read_json(out / "train.json")["provenance"]["data"]["rows"]["revision"] == OLD
    succeeds(1, *command, "output.overwrite=true", faults={0: on_loopback})
    assert cases.read_json(out / "train.json")["provenance"]["data"]["rows"]["revision"] == NEW

"""A Hub on loopback that is busy now and then, counts what it is asked, and may go away."""

from functools import partial
from pathlib import Path
from types import SimpleNamespace

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from huggingface_hub import HfFileSystem, constants, hf_hub_download

from seqtool import Scorer
from seqtool.config import DataConfig
from seqtool.data.readers import hub_datasets, read_rows
from seqtool.data.readers.sources import Sources
from seqtool.runtime.world import World
from tests import field, mock_hub
from tests.cli import read_jsonl, seqtool
from tests.data.readers.test_hub_commits import use_hub
from tests.model_sources.test_hub import point_at  # noqa: F401
from tests.scale.launch import succeeds

QUESTIONS = [{"goal": f"Goal {n}", "sol1": "Yes", "sol2": "No", "label": n % 2} for n in range(6)]
PAIRS = [{"sentence_good": "A cat sat.", "sentence_bad": "A sat cat.", "UID": "cats"}] * 2
TEXTS = [{"text": f"Row {n}", "notes": "x"} for n in range(200)]


def write_repo(folder, configs):
    """`configs` has the rows of each split of each config."""
    card = []
    for config, splits in configs.items():
        (folder / config).mkdir(parents=True)
        for split, rows in splits.items():
            pq.write_table(pa.Table.from_pylist(rows), folder / config / f"{split}-0.parquet")
        files = [{"split": split, "path": f"{config}/{split}-*"} for split in splits]
        card.append({"config_name": config, "data_files": files})
    (folder / "README.md").write_text(f"---\n{yaml.safe_dump({'configs': card})}---\n")
    return folder


@pytest.fixture
def pauses(monkeypatch):
    """The seconds for which huggingface_hub would have slept."""
    seconds = []
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=seconds.append))
    return seconds


@pytest.fixture
def new_process(point_at, tmp_path, monkeypatch):  # noqa: F811
    """Forget all but what is on the disk. With `cache`, start from an empty one of that name."""

    def start(url, cache=None):
        point_at(url)
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", url)
        HfFileSystem.clear_instance_cache()
        if cache is not None:
            monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / cache / "hub"))
            monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / cache / "datasets")

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)  # it is on another host
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)  # and so are they
    return start


@pytest.fixture
def hub(new_process, pauses, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    piqa = {"default": {"train": QUESTIONS[:3], "validation": QUESTIONS[3:]}}
    with mock_hub.serving() as hub:
        hub.repos = {
            "acme/model": field.models() / "base",
            "baber/piqa": write_repo(tmp_path / "piqa", piqa),
            "acme/texts": write_repo(tmp_path / "texts", {"default": {"train": TEXTS}}),
        }
        new_process(hub.url, "cache")
        yield hub


def go_offline(new_process, hub, monkeypatch):
    new_process(hub.url)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


def model_score():
    return next(Scorer.from_pretrained("acme/model").score([{"text": "A cat sat."}]))["logprob"]


def texts(**settings):
    data = Sources().pin(DataConfig("hf:acme/texts", **settings), World())
    return [row.fields["text"] for row in read_rows(data)]


def tasks(*settings, folder):
    model = f"model={field.models() / 'base'}"
    outcome = seqtool("eval-tasks", model, *settings, f"output.dir={folder}")
    assert outcome.code == 0, outcome.stderr
    return read_jsonl(Path(folder, "items.jsonl"))


@pytest.mark.parametrize("load", [model_score, texts])
def test_one_429_at_any_request_ends_nothing(hub, new_process, load):
    expected, count = load(), len(hub.requests)
    for place in range(count):
        hub.requests, hub.busy_at = [], [place]
        new_process(hub.url, f"cache-{place}")
        assert load() == expected and len(hub.requests) > count


def test_with_only_the_config_cached_a_busy_hub_is_waited_for_and_then_named(hub, pauses):
    hf_hub_download("acme/model", "config.json")
    hub.refusals["acme/model"] = (429, "")
    outcome = seqtool("eval-ppl", f"+data={field.DOCS}", "model=acme/model")
    assert outcome.code == 1 and "the Hub answered 429" in outcome.stderr and pauses

    hub.refusals, hub.requests, hub.busy_at = {}, [], [0, 1]
    assert model_score() < 0


def test_a_preset_that_ran_online_runs_offline(hub, new_process, monkeypatch):
    online = tasks("task=piqa", "task.shots=1", folder="online")
    assert len(online) == 3
    hub.requests.clear()
    new_process(hub.url)
    assert tasks("task=piqa", "task.shots=1", folder="warm") == online
    assert hub.requests == ["HEAD /datasets/baber/piqa/resolve/main/README.md"]
    go_offline(new_process, hub, monkeypatch)
    assert tasks("task=piqa", "task.shots=1", folder="offline") == online


def test_each_config_of_a_task_is_fetched_once(hub, new_process, tmp_path):
    configs = {name: {"train": PAIRS} for name in ("a", "b", "c")}
    hub.repos["nyu-mll/blimp"] = write_repo(tmp_path / "blimp", configs)
    blimp = "task=blimp", "task.configs=[a,b,c]"
    cold = tasks(*blimp, folder="cold")
    assert len(cold) == 6 and len(hub.requests) <= 7 + 6 * len(configs)
    hub.requests.clear()
    new_process(hub.url)
    assert tasks(*blimp, folder="warm") == cold and len(hub.requests) == 1


def test_a_copy_serves_no_more_rows_than_it_has_and_no_other_commit(hub, new_process, tmp_path):
    expected = [row["text"] for row in TEXTS]
    for limit in (3, 2, 150, None):
        assert texts(limit=limit) == expected[:limit]
    hub.repos["acme/texts"] = write_repo(tmp_path / "pushed", {"default": {"train": TEXTS[5:]}})
    hub.commit = "b" * 40
    new_process(hub.url)
    assert texts() == expected[5:]
    hub.refusals["acme/texts"] = (429, "")
    new_process(hub.url)
    assert texts() == expected[5:]


def test_large_data_is_streamed_unless_few_rows_are_read(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(hub_datasets, "_CACHED_BYTES", 100)
    assert len(texts()) == len(TEXTS) and not list(tmp_path.rglob("*.arrows"))
    assert len(texts(limit=3)) == 3 and len(list(tmp_path.rglob("*.arrows"))) == 1


def test_validation_streams_once_and_one_rank_asks(hub, tmp_path):
    faults = dict.fromkeys((0, 1), partial(use_hub, hub.url, tmp_path / "shared"))
    valid = "train.valid.held=hf:acme/texts", "train.steps=3", "train.valid_every=1"
    command = "train", f"+data={field.DOCS}", "model=acme/model", *valid
    succeeds(2, *command, f"output.dir={tmp_path / 'cold'}", faults=faults)
    assert sum(request.endswith(".parquet") for request in hub.requests) <= 2
    hub.requests.clear()
    succeeds(2, *command, f"output.dir={tmp_path / 'warm'}", faults=faults)
    for_commits = [request for request in hub.requests if "/main/" in request]
    assert len(for_commits) == len(set(for_commits)), hub.requests
    assert sum("acme/texts" in request for request in hub.requests) == 1

"""Models that are missing, gated or out of reach, against a Hub on loopback and an empty cache."""

import json
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import constants
from huggingface_hub.utils import _http

from seqtool import Scorer
from seqtool.config import Config, ModelConfig
from seqtool.data.tokenize.vocabulary import load_vocabulary
from seqtool.engine.loading import load_model
from seqtool.errors import ConfigError, RunError
from seqtool.models.hub import Hub, explained
from seqtool.models.resolve import identify_model, resolve_model
from seqtool.models.source import Models
from seqtool.models.starting_models import keep_starting_models, kept_copy
from tests import mock_hub, models
from tests.cli import read_jsonl, seqtool, write_jsonl
from tests.scale.launch import forked

COMMANDS = ["eval-ppl", "score-logprobs", "collate-check", "train"]
each_outage = pytest.mark.parametrize(
    "command, stalls", [*((command, False) for command in COMMANDS), ("eval-ppl", True)]
)


@pytest.fixture(scope="module")
def repos(tmp_path_factory):
    """A model with a tokenizer of 97 words, which loads at once, and an adapter for it."""
    from peft import LoraConfig, get_peft_model
    from tokenizers import Tokenizer, pre_tokenizers
    from tokenizers.models import WordLevel
    from transformers import PreTrainedTokenizerFast

    root = tmp_path_factory.mktemp("repos")
    for name, numbers in [
        ("model", range(97)),
        ("large-tokenizer", range(200)),
        ("other-tokenizer", range(89, -1, -1)),
        ("extended-tokenizer", range(99)),
    ]:
        words = Tokenizer(WordLevel({f"w{n}": id_ for id_, n in enumerate(numbers)}, "w0"))
        words.pre_tokenizer = pre_tokenizers.Whitespace()
        PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w2").save_pretrained(root / name)
    model = models.tiny("llama")
    model.save_pretrained(root / "model")
    models.tiny("gpt2", eos_token_id=96).save_pretrained(root / "no-tokenizer")
    lora = LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    get_peft_model(model, lora).save_pretrained(root / "adapter")
    return {f"acme/{folder.name}": folder for folder in root.iterdir()}


@pytest.fixture
def point_at(tmp_path, monkeypatch):
    """Do what a new process with HF_ENDPOINT would: the libraries read it only on import."""

    def point(url, timeout=30):
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", timeout)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", url)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    return point


@pytest.fixture(autouse=True)
def hub(repos, point_at, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(Path("rows.jsonl"), [{"text": "w5 w6 w7"}, {"text": "w8 w9"}])
    with mock_hub.serving() as hub:
        hub.repos = dict(repos)
        hub.refusals = {"acme/gated": (401, "GatedRepo")}
        point_at(hub.url)
        yield hub


@pytest.fixture
def no_retries(monkeypatch):
    """A library that pauses to try again fails the test."""
    monkeypatch.setattr("huggingface_hub.utils._http.time", _NoSleep())


class _NoSleep:
    def sleep(self, _):
        pytest.fail("a request was retried")


def run(command, *settings):
    return seqtool(command, "+data=rows.jsonl", *settings)


def assert_refused(outcome, code, message):
    assert (outcome.code, outcome.stdout) == (code, ""), outcome.stderr
    assert message in outcome.stderr and len(outcome.stderr.splitlines()) == 1


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    "settings, code, message",
    [
        ("model=acme/missing", 2, "acme/missing is not a folder here, and the Hub did not serve"),
        ("model=./missing", 2, "there is no folder ./missing"),
        ("model=acme/gated", 2, "acme/gated is gated"),
        ("model=acme/model model.tokenizer=acme/large-tokenizer", 2, "200 tokens"),
        ("model=acme/model model.tokenizer=acme/other-tokenizer", 2, "does not fit acme/model"),
    ],
)
def test_each_command_refuses_a_bad_model(command, settings, code, message, no_retries):
    assert_refused(run(command, *settings.split()), code, message)


@pytest.mark.parametrize(
    "settings, code, message",
    [
        ("model=acme/model model.revision=v9", 2, "no such revision"),
        ("model=acme/model model.tokenizer=acme/gated", 2, "acme/gated is gated"),
        ("model=acme/model reference=acme/gated", 2, "acme/gated is gated"),
        ("model=acme/model model.adapter=acme/missing", 2, "acme/missing is not a folder"),
        ("model=acme/model model.adapter=acme/model", 2, "not a peft adapter"),
        ("model=acme/no-tokenizer", 2, "it has no tokenizer"),
        ("model=acme/adapter", 2, "model.adapter=acme/adapter"),
        ("model=acme/large-tokenizer", 2, "has no config.json"),
    ],
)
def test_each_part_of_a_model_is_checked(settings, code, message, no_retries):
    assert_refused(run("eval-ppl", *settings.split()), code, message)


def test_a_named_tokenizer_may_have_more_tokens_but_must_have_the_end_token():
    Scorer.from_pretrained("acme/model", tokenizer="acme/extended-tokenizer")
    with pytest.raises(ConfigError, match="lacks that model's end token, id 96"):
        Scorer.from_pretrained("acme/no-tokenizer", tokenizer="acme/other-tokenizer")


def test_folders_that_would_mislead_are_refused(repos):
    outcome = run("eval-ppl", f"model={repos['acme/model']}", "model.revision=step1000")
    assert_refused(outcome, 2, "model.revision is for a Hub id")
    config = shutil.copytree(repos["acme/adapter"], Path("lora")) / "adapter_config.json"
    for base, message in [("/moved/base", "no folder /moved/base"), (None, "names no base")]:
        config.write_text(json.dumps({"base_model_name_or_path": base}))
        assert_refused(run("eval-ppl", "model=lora"), 2, message)


@each_outage
def test_no_network_and_no_cached_model(command, stalls, point_at, no_retries):
    with mock_hub.dead_port(stalls) as url:
        point_at(url, timeout=0.05)
        assert_refused(run(command, "model=acme/model"), 1, "the Hub cannot be reached")


@each_outage
def test_a_cached_model_needs_no_network(command, stalls, point_at, no_retries):
    model = ["model=acme/model", "model.adapter=acme/adapter"]
    Scorer.from_pretrained("acme/model", adapter="acme/adapter")
    with mock_hub.dead_port(stalls) as url:
        point_at(url, timeout=0.05)
        outcome = run(command, *model)
    assert outcome.code == 0, outcome.stderr
    assert not constants.HF_HUB_OFFLINE


@pytest.mark.parametrize("refusal", [(401, "GatedRepo"), (429, "")])
def test_a_cached_model_outlives_the_hubs_refusal(refusal, hub, point_at, no_retries):
    records = read_jsonl("rows.jsonl")
    served = list(Scorer.from_pretrained("acme/model").score(records))
    hub.refusals["acme/model"], hub.requests = refusal, []
    point_at(hub.url)
    assert list(Scorer.from_pretrained("acme/model").score(records)) == served
    assert len(hub.requests) == 1


def test_cached_tokenizer_without_weights_says_that_the_network_is_missing(point_at, no_retries):
    assert run("collate-check", "model=acme/model").code == 0
    with mock_hub.dead_port(stalls=False) as url:
        point_at(url)
        outcome = run("eval-ppl", "model=acme/model")
    assert outcome.code == 1 and "cannot be reached" in outcome.stderr.splitlines()[-1]


def test_a_cached_model_costs_few_requests_and_follows_a_new_commit(hub, point_at):
    def recorded_commit(folder):
        hub.requests.clear()
        point_at(hub.url)
        assert run("eval-ppl", "model=acme/model", f"output.dir={folder}").code == 0
        return json.loads(Path(folder, "results.json").read_text())["provenance"]["model"][
            "revision"
        ]

    assert recorded_commit("cold") == recorded_commit("warm") == hub.commit
    assert len(hub.requests) <= 5, hub.requests  # the commit, two adapters, two by the tokenizer
    hub.commit = "b" * 40
    assert recorded_commit("updated") == hub.commit


def test_a_repository_with_an_adapter_in_a_subfolder_needs_a_choice(hub, repos, tmp_path):
    folder = shutil.copytree(repos["acme/model"], tmp_path / "upload")
    shutil.copytree(repos["acme/adapter"], folder / "lora_adapter")
    hub.repos["acme/tuned"] = folder
    outcome = run("eval-ppl", "model=acme/tuned")
    assert outcome.code == 2 and "model.adapter=<folder>/lora_adapter" in outcome.stderr
    assert run("eval-ppl", "model=acme/tuned", "model.adapter=none").code == 0


def test_a_full_disk_is_not_blamed_on_the_model():
    with pytest.raises(RunError, match="the disk is full"), explained("acme/model"):
        raise OSError(28, "No space left on device")


def test_text_for_a_model_folder_without_a_tokenizer(repos):
    outcome = run("eval-ppl", f"model={repos['acme/no-tokenizer']}", "data.on_error=skip")
    assert outcome.code == 2 and "Name one with model.tokenizer" in outcome.stderr
    assert "on_error" not in outcome.stderr


def test_a_hub_data_set_with_no_network(repos, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    outcome = seqtool("eval-ppl", "+data=hf:acme/rows", f"model={repos['acme/model']}")
    assert outcome.code == 1 and "the Hub cannot be reached" in outcome.stderr


def test_a_process_sees_a_commit_that_was_pushed_meanwhile(hub, repos, tmp_path):
    def score(path):
        return next(Scorer.from_pretrained(path).score([{"text": "w5 w6 w7"}]))["logprob"]

    before = score("acme/model")
    pushed = shutil.copytree(repos["acme/model"], tmp_path / "pushed")
    models.tiny("llama", seed=1).save_pretrained(pushed)
    hub.repos["acme/model"], hub.commit = pushed, "b" * 40
    assert score("acme/model") == score(pushed) != before


def test_those_who_share_a_hub_object_ask_once_and_keep_its_commit(hub):
    shared, first_commit = Hub(), hub.commit
    assert resolve_model(ModelConfig("acme/model"), hub=shared).weights.commit == first_commit
    hub.commit, hub.requests = "b" * 40, []
    assert resolve_model(ModelConfig("acme/model"), hub=shared).weights.commit == first_commit
    assert hub.requests == []


def test_an_adapter_is_read_at_the_commit_that_was_resolved(hub):
    source = resolve_model(ModelConfig("acme/model", adapter="acme/adapter"))
    hub.requests.clear()
    load_vocabulary(source)
    load_model(source, torch.float32, torch.device("cpu"))
    of_adapter = [request for request in hub.requests if "acme/adapter" in request]
    assert of_adapter and all(hub.commit in request for request in of_adapter)


def test_a_runs_copy_of_a_tokenizer_stays_with_the_commit_of_its_model(hub, repos):
    tokenizer = shutil.copytree(repos["acme/model"], Path("earlier/starting-models/tokenizer"))
    config, shared = Config(model=ModelConfig("acme/model", tokenizer=str(tokenizer))), Hub()
    source = identify_model(resolve_model(config.model, hub=shared))
    keep_starting_models(config, Models(source), Path("run"), resumes=False)
    hub.commit = "b" * 40
    assert kept_copy(source, Path("run"), 0, shared).weights.commit == "a" * 40


def test_a_rank_never_falls_back_on_another_commit_than_the_first_ranks(hub, tmp_path):
    assert run("eval-ppl", "model=acme/model").code == 0  # which fills the cache
    hub.commit = "b" * 40
    with mock_hub.dead_port(False) as silent:
        cache = shutil.copytree(tmp_path / "cache", tmp_path / "other-cache", symlinks=True)
        faults = {
            0: partial(_use_hub, hub.url, tmp_path / "cache"),
            1: partial(_use_hub_without_pauses, silent, cache),
        }
        data, out = f"data={tmp_path / 'rows.jsonl'}", f"output.dir={tmp_path / 'out'}"
        outcomes = forked(2, "eval-ppl", data, out, "model=acme/model", faults=faults)
    assert [outcome.code for outcome in outcomes] == [1, 1]
    assert "the Hub cannot be reached" in outcomes[1].stderr


def _use_hub_without_pauses(url, cache):
    _use_hub(url, cache)
    _http.time = SimpleNamespace(sleep=lambda seconds: None)


def _use_hub(url, cache):
    constants.ENDPOINT, constants.HF_HUB_CACHE, constants.HF_HUB_OFFLINE = url, str(cache), False
    constants.HUGGINGFACE_CO_URL_TEMPLATE = url + "/{repo_id}/resolve/{revision}/{filename}"
    constants.HF_HUB_DISABLE_TELEMETRY = constants.HF_HUB_DISABLE_IMPLICIT_TOKEN = True


def test_a_tokenizer_config_without_its_vocabulary(repos, tmp_path):
    folder = shutil.copytree(repos["acme/no-tokenizer"], tmp_path / "partial")
    added = {str(n): {"content": f"<{n}>", "special": False} for n in range(90, 95)}
    config = {"tokenizer_class": "GPT2Tokenizer", "added_tokens_decoder": added}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    assert_refused(run("eval-ppl", f"model={folder}"), 2, "it has no tokenizer")
    Scorer.from_pretrained(folder, tokenizer=repos["acme/model"])

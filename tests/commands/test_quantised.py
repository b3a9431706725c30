"""A GGUF file as a model, and eval-ppl's figures against a reference, from full logits."""

import copy
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from huggingface_hub import constants
from transformers import AutoModelForCausalLM, AutoTokenizer

from scripts.parity.gguf_models import CASES, sentencepiece, tiny_model, tiny_tokenizer
from scripts.parity.gguf_writer import write_gguf
from seqtool import Scorer
from seqtool.data.tokenize.vocabulary import load_vocabulary
from seqtool.engine.loading import load_model
from seqtool.errors import ConfigError
from tests import mock_hub, models, reference
from tests.cli import seqtool, write_jsonl
from tests.report.pages.browser import MARKUP, in_chromium

TEXTS = [
    "Rain fell on the harbour all night.",
    "In 2001, there were  10 of them.",
    "Zwo\u0308lf Boxka\u0308mpfer jagen Viktor.",  # the tokenizer's normaliser joins these accents
    "for n in range(3): print(n)",
    "The committee will meet again on Tuesday, once the figures are in.",
    "Go.",
]
DATA = ("+data=rows.jsonl", "output.dir=run")


@pytest.fixture(scope="module")
def tokenizer():
    """Like Qwen's, it has a normaliser, which no GGUF file can hold."""
    from tokenizers import normalizers
    from transformers import TokenizersBackend

    backend, end = tiny_tokenizer().backend_tokenizer, "<|endoftext|>"
    backend.normalizer = normalizers.NFC()
    return TokenizersBackend(tokenizer_object=backend, bos_token=end, eos_token=end)


@pytest.fixture(scope="module")
def original():
    return tiny_model("llama")


@pytest.fixture(scope="module")
def rounded(original):
    """The weights that a Q4_0 file holds. Its blocks lie within rows, which it reorders."""
    model, kind = copy.deepcopy(original), gguf.GGMLQuantizationType.Q4_0
    for weight in (weight for weight in model.parameters() if weight.ndim == 2):
        weight.data = torch.tensor(gguf.dequantize(gguf.quantize(weight.data.numpy(), kind), kind))
    return model


@pytest.fixture(scope="module")
def files(tmp_path_factory, original, tokenizer):
    folder = tmp_path_factory.mktemp("quantised")
    original.save_pretrained(folder / "original")
    tokenizer.save_pretrained(folder / "original")
    write_gguf(folder / "q4.gguf", original, tokenizer, "Q4_0")
    rows = ({"text": text, "kind": [MARKUP, "b"][n % 2]} for n, text in enumerate(TEXTS))
    write_jsonl(folder / "rows.jsonl", rows)
    return folder


@pytest.fixture(autouse=True)
def in_a_copy(files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work"))


@pytest.fixture
def write(original, tokenizer):
    def write(metadata=None, tensors=None, name="x.gguf"):
        return str(write_gguf(Path(name), original, tokenizer, "Q8_0", metadata, tensors))

    return write


def evaluated(*settings):
    outcome = seqtool("eval-ppl", *DATA, *settings)
    assert outcome.code == 0, outcome.stderr
    return outcome, json.loads(Path("run/results.json").read_text())


def refusal(*settings, command="eval-ppl"):
    outcome = seqtool(command, *DATA[command == "export" :], *settings)
    assert outcome.code == 2, outcome.stderr
    return outcome.stderr


def loaded(path):
    return load_model(models.source(path), torch.float32, torch.device("cpu"))


def full_logit_figures(model, base, tokenizer, texts):
    rows = [[tokenizer.bos_token_id, *tokenizer.encode(text)] for text in texts]
    q, p = (
        np.concatenate([reference.distributions(each, ids) for ids in rows])
        for each in (model, base)
    )
    targets = np.concatenate([ids[1:] for ids in rows])
    ours, theirs = (-each[np.arange(len(targets)), targets] for each in (q, p))
    kl, change = (np.exp(p) * (p - q)).sum(1), np.exp(-ours) - np.exp(-theirs)
    levels = {"min": 0, "max": 100}
    levels |= {str(level): level for level in (0.1, 1, 5, 10, 25, 50, 75, 90, 95, 99, 99.9)}
    return {
        "loss": theirs.mean(),
        "perplexity": np.exp(theirs.mean()),
        "loss_difference": ours.mean() - theirs.mean(),
        "perplexity_ratio": np.exp(ours.mean()) / np.exp(theirs.mean()),
        "perplexity_difference": np.exp(ours.mean()) - np.exp(theirs.mean()),
        "loss_correlation": np.corrcoef(ours, theirs)[0, 1],
        "kl": kl.mean(),
        "kl_percentiles": {name: np.percentile(kl, at) for name, at in levels.items()},
        "probability_change": change.mean(),
        "probability_change_rms": np.sqrt(np.mean(change**2)),
        "probability_change_percentiles": {
            k: np.percentile(change, at) for k, at in levels.items()
        },
        "top1_agreement": np.mean(q.argmax(1) == p.argmax(1)),
    }


def assert_figures(found, expected):
    assert {key for key in found if not key.endswith("_ci")} == set(expected)
    for key, value in expected.items():
        assert found[key] == pytest.approx(value, rel=1e-4, abs=1e-8), key


@pytest.mark.parametrize("batching", [[], ["collator=padded", "collator.max_tokens=40"]])
def test_the_figures_are_those_of_full_logits(batching, rounded, original, tokenizer):
    settings = ("model=q4.gguf", "reference=original", "data.group_by=kind")
    outcome, results = evaluated(*settings, *batching)
    expected = full_logit_figures(rounded, original, tokenizer, TEXTS)
    assert_figures(results["overall"]["reference"], expected)
    group = full_logit_figures(rounded, original, tokenizer, TEXTS[1::2])
    group = {key: value for key, value in group.items() if "percentiles" not in key}
    assert_figures(results["datasets"]["rows"]["groups"]["b"]["reference"], group)
    assert f"{expected['perplexity_ratio']:.4f}" in outcome.stdout
    assert f"{expected['top1_agreement']:.2%}" in outcome.stdout
    assert "tokenizer" not in outcome.stderr


def test_a_sweep_of_files_takes_its_tokenizer_from_a_stored_reference(
    rounded, original, tokenizer, write
):
    stored = ["model=original", "output.as_reference=true", "output.dir=base"]
    assert seqtool("eval-ppl", DATA[0], *stored).code == 0
    shutil.rmtree("original")
    write()
    outcome = seqtool("eval-ppl", "-m", *DATA, "model=*.gguf", "reference=./base")
    assert outcome.code == 0 and "tokenizer" not in outcome.stderr, outcome.stderr
    results = [json.loads(file.read_text()) for file in Path("run").glob("*/results.json")]
    by_file = {result["config"]["model"]["path"]: result["overall"] for result in results}
    assert by_file.keys() == {"./q4.gguf", "./x.gguf"}
    expected = full_logit_figures(rounded, original, tokenizer, TEXTS)
    assert_figures(by_file["./q4.gguf"]["reference"], expected)


def test_a_gguf_file_with_a_rebuilt_tokenizer_can_be_stored(rounded, original, tokenizer):
    write_jsonl(Path("rows.jsonl"), [{"text": text} for text in TEXTS[:2]])
    stored = ["model=q4.gguf", "output.as_reference=true", "output.dir=base"]
    assert seqtool("eval-ppl", DATA[0], *stored).code == 0
    _, results = evaluated("model=q4.gguf", "reference=./base")
    assert results["overall"]["reference"]["kl_percentiles"]["max"] < 1e-6

    judging = ["model=original", "reference=./base", "output.overwrite=true"]
    assert "model.tokenizer=<the original model>" in " ".join(refusal(*judging).split())
    stored += ["model.tokenizer=original", "output.overwrite=true"]
    assert seqtool("eval-ppl", DATA[0], *stored).code == 0
    expected = full_logit_figures(original, rounded, tokenizer, TEXTS[:2])
    assert_figures(evaluated(*judging)[1]["overall"]["reference"], expected)


def test_a_gguf_file_is_not_quantised_again():
    assert "its own quantisation" in refusal("model=q4.gguf", "model.quantize=nf4")


def test_a_gguf_file_can_be_the_reference(rounded, original, tokenizer):
    _, results = evaluated("model=original", "reference=q4.gguf")
    expected = full_logit_figures(original, rounded, tokenizer, TEXTS)
    assert_figures(results["overall"]["reference"], expected)


def test_a_file_is_no_distance_from_itself():
    found = evaluated("model=q4.gguf", "reference=q4.gguf")[1]["overall"]["reference"]
    assert (found["perplexity_ratio"], found["top1_agreement_ci"]) == (1, [1, 1])
    assert found["kl_percentiles"]["max"] < 1e-6 and found["probability_change_rms"] == 0
    assert "too small to draw" in Path("run/report.html").read_text()


def test_the_page_has_every_percentile_and_fits_a_phone():
    _, results = evaluated("model=q4.gguf", "reference=original", "data.group_by=kind")
    page, found = in_chromium(Path("run/report.html").resolve()), results["overall"]["reference"]
    assert page.faults == [] and "script" not in [tag for tag, _ in page.tags]
    assert all(f"{value:.6f}" in page.text for value in found["kl_percentiles"].values())
    assert f"99.9: {found['kl_percentiles']['99.9']:.5g}" in page.text  # a dot of the plot


@pytest.mark.parametrize("case", [case for case in CASES if "27B" not in case])
def test_an_unquantised_file_is_the_model_that_it_was_made_from(case, tokenizer, caplog):
    model, ids = tiny_model(case), list(range(100, 180))
    found = loaded(write_gguf(Path("f32.gguf"), model, tokenizer))
    found.set_attn_implementation("eager")  # the one that has Gemma's soft cap
    np.testing.assert_allclose(*(reference.log_probs(m, ids) for m in (found, model)), atol=2e-5)
    assert "may be wrong" not in caplog.text


def test_the_scorer_loads_one_beside_an_adapter_and_another_tokenizer(rounded, tokenizer):
    Path("adapter_config.json").write_text('{"base_model_name_or_path": "elsewhere"}')
    Path("tokenizer_config.json").write_text('{"bos_token": "a", "add_bos_token": true}')
    (line,) = Scorer.from_pretrained(Path("q4.gguf")).score([{"text": TEXTS[0]}])
    ids = [tokenizer.bos_token_id, *tokenizer.encode(TEXTS[0])]
    assert line["token_logprobs"] == pytest.approx(reference.log_probs(rounded, ids), abs=1e-4)


def test_a_rerun_knows_the_file_by_its_content_and_its_tokenizer(write):
    outcome, first = evaluated("model=q4.gguf")
    assert "The tokenizer of q4.gguf is rebuilt" in outcome.stderr
    shutil.copy("q4.gguf", "moved.gguf")
    assert "had finished" in evaluated("model=moved.gguf")[0].stderr
    assert "model.tokenizer" in refusal("model=q4.gguf", "model.tokenizer=original")
    write(name="q4.gguf")
    assert first["provenance"]["model"]["revision"][:8] in refusal("model=q4.gguf")


def test_a_rebuilt_tokenizer_splits_and_starts_as_the_file_says(write, tokenizer):
    def ids(text, **entries):
        path = write({f"tokenizer.ggml.{key}": value for key, value in entries.items()})
        return load_vocabulary(models.source(path)).tokenizer.encode(text)

    assert ids(TEXTS[1]) == tokenizer.encode(TEXTS[1])
    assert ids(" 100", pre="smollm") == tokenizer.convert_tokens_to_ids(list("Ġ100"))
    start, the = [tokenizer.bos_token_id], tokenizer.encode(" the")
    assert ids(" the", add_bos_token=True) == start + the
    assert ids(" the", pre="llama-bpe", add_bos_token=None, merges=["i n"]) == start + the
    assert ids(" the", pre="llama-bpe") == the
    pieces = sentencepiece(tokenizer, 608)
    spelled = [
        [pieces["tokens"][id_] for id_ in ids("a", **pieces, add_space_prefix=spaced)]
        for spaced in (True, False)
    ]
    assert spelled == [["<s>", "▁a"], ["<s>", "a"]]


def test_a_tokenizer_that_cannot_be_rebuilt_must_be_named(write):
    path = write({"tokenizer.ggml.pre": "deepseek-v3"})
    assert "by the rule 'deepseek-v3'. Name the original's" in refusal(f"model={path}")
    assert load_vocabulary(models.source(path, tokenizer="original")).tokenizer is not None


def test_a_named_tokenizer_is_held_to_the_file(write, tokenizer, caplog):
    path = write({"tokenizer.ggml.add_bos_token": True, "tokenizer.chat_template": "{{ 1 }}"})
    named = load_vocabulary(models.source(path, tokenizer="original")).tokenizer
    assert named.chat_template == "{{ 1 }}" and "adds no BOS, and the file asks" in caplog.text
    load_vocabulary(models.source(write({"tokenizer.ggml.pre": "smollm"}), tokenizer="original"))
    assert "splits some texts differently from the file's rule" in caplog.text
    tokens = [*tokenizer.convert_ids_to_tokens(range(600)), *(f"[PAD{n}]" for n in range(8))]
    tokens[600] = "<|im_end|>"
    message = refusal(f"model={write({'tokenizer.ggml.tokens': tokens})}", "reference=original")
    assert "differ in 1 token, such as id 600, which is '<|im_end|>' in the file" in message


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"general.architecture": "rwkv7"}, {}, "architecture rwkv7, which transformers cannot"),
        ({"general.type": "adapter"}, {}, "of the type 'adapter'"),
        ({"split.count": 2}, {}, "llama-gguf-split --merge"),
        ({"llama.rope.scaling.type": "new", "llama.rope.scaling.factor": 2.0}, {}, "scales RoPE"),
        ({}, {"rope_freqs.weight": np.arange(1, 9)}, "scales RoPE"),
        ({}, {"blk.0.attn_q.bias": np.ones(32)}, "holds 1 tensor (blk.0.attn_q.bias)"),
        ({}, {"blk.1.ffn_up.weight": None}, "lacks 1 tensor (model.layers.1.mlp.up_proj"),
        ({"llama.embedding_length": None}, {}, "lacks the setting llama.embedding_length"),
    ],
)
def test_a_file_that_would_give_wrong_scores_is_refused(write, metadata, tensors, message):
    with pytest.raises(ConfigError) as error:
        loaded(write(metadata, tensors))
    assert message in str(error.value)


def test_a_setting_that_nothing_reads_is_refused(write):
    model = f"model={write({'llama.attention.scale': 0.5})}"
    message = " ".join(refusal(model).split())
    assert "llama.attention.scale=0.5" in message and "reference=<original>" in message
    assert "cannot stand in" in " ".join(refusal(model, "reference=original").split())


def test_a_setting_that_changes_nothing_is_no_fault(write):
    plain = loaded(write(name="plain.gguf"))
    stated = loaded(write({"llama.attention.causal": True, "llama.rope.scaling.factor": 1.0}))
    ids = list(range(100, 120))
    assert list(reference.log_probs(stated, ids)) == list(reference.log_probs(plain, ids))


def test_the_references_config_supplies_a_setting_that_nothing_reads(tokenizer):
    model = models.tiny("starcoder2", vocab_size=608, sliding_window=4)
    model.save_pretrained("windowed")
    tokenizer.save_pretrained("windowed")
    write_gguf(Path("x.gguf"), model, tokenizer, "F32", {"starcoder2.attention.sliding_window": 4})
    assert "sliding_window=4" in refusal("model=x.gguf")
    _, results = evaluated("model=x.gguf", "reference=windowed")
    assert results["overall"]["reference"]["kl"] < 1e-6


def test_an_architecture_that_is_not_checked_loads_with_a_warning(tokenizer, caplog):
    model = models.tiny("starcoder2", vocab_size=608)
    file = write_gguf(Path("x.gguf"), model, tokenizer)
    torch.testing.assert_close(loaded(file).state_dict(), model.state_dict())
    assert "starcoder2, which seqtool has not checked" in caplog.text


@pytest.mark.parametrize("kept", [4, 20, 300, 9000, -20000, -40])
def test_a_cut_file_is_refused(kept):
    Path("cut.gguf").write_bytes(Path("q4.gguf").read_bytes()[:kept])
    with pytest.raises(ConfigError, match=r"cut\.gguf is cut short or damaged"):
        Scorer.from_pretrained("cut.gguf")


def test_other_mistakes_are_named(monkeypatch):
    Path("empty.gguf").touch()
    Path("lfs.gguf").write_text("version https://git-lfs.github.com/spec/v1\n")
    for path, options, message in [
        ("empty.gguf", {}, "is no GGUF file"),
        ("lfs.gguf", {}, "Git LFS pointer"),
        ("a-00002-of-00003.gguf", {}, "one part of a split"),
        ("absent.gguf", {}, "There is no file"),
        ("original/a/absent.gguf", {}, "There is no file"),
        (".", {}, "Did you mean .*gguf"),
        ("q4.gguf", {"revision": "v2"}, "is a file. Remove it"),
        ("original", {"adapter": "q4.gguf"}, "can only be a whole model"),
    ]:
        with pytest.raises(ConfigError, match=message):
            Scorer.from_pretrained(path, **options)
    monkeypatch.setattr("seqtool.models.gguf.find_spec", lambda name: None)
    assert "needs the extra seqtool[gguf]" in refusal("model=q4.gguf")


def test_it_is_not_trained_but_can_be_exported(rounded, tokenizer):
    assert "`seqtool export`" in refusal("model=q4.gguf", command="train")
    settings = ("model.tokenizer=original", "export.dtype=fp32", "output.dir=plain")
    outcome = seqtool("export", "model=q4.gguf", *settings)
    assert outcome.code == 0, outcome.stderr
    model, ids = AutoModelForCausalLM.from_pretrained("plain"), tokenizer.encode(TEXTS[2])
    assert AutoTokenizer.from_pretrained("plain").encode(TEXTS[2]) == ids
    torch.testing.assert_close(model.state_dict(), rounded.state_dict(), atol=0, rtol=0)
    assert model.config.rope_parameters == rounded.config.rope_parameters


def test_a_file_on_the_hub_is_the_same_model(tmp_path, monkeypatch):
    _, local = evaluated("model=q4.gguf", "reference=original")
    Path("repo").mkdir()
    shutil.copy("q4.gguf", "repo")
    with mock_hub.serving() as hub:
        hub.repos = {"acme/quants": Path("repo"), "acme/original": Path("original")}
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", hub.url)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)
        pinned = ("reference=acme/original", f"reference.revision={hub.commit}")
        _, remote = evaluated("model=acme/quants/q4.gguf", *pinned, "output.overwrite=true")
        assert "acme/quants has no file q5.gguf" in refusal("model=acme/quants/q5.gguf")
    assert remote["overall"] == local["overall"]
    assert remote["provenance"]["model"]["revision"] == local["provenance"]["model"]["revision"]
    assert remote["config"]["model"]["tokenizer"].endswith(hub.commit)


def test_loading_leaves_no_progress_bar_in_a_piped_log():
    command = [sys.executable, "-m", "seqtool", "eval-ppl", *DATA, "model=q4.gguf"]
    # Without the delay, a tiny file shows the bar that a large one would.
    environment = os.environ | {"TQDM_DELAY": "0"}
    environment.pop("TQDM_DISABLE", None)
    ended = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert "GGUF tensors" not in ended.stderr and "%|" not in ended.stderr


def test_a_typed_sentence_shows_no_empty_intervals_and_no_ranking():
    settings = ("model=q4.gguf", "reference=original", "output.dir=run")
    outcome = seqtool("eval-ppl", "data.text=The cat sat.", *settings)
    assert "KL, median" in outcome.stdout and "a single short one" in outcome.stdout
    shown = outcome.stdout + Path("run/report.html").read_text()
    assert "<h2>The text</h2>" in shown and "95% interval" not in shown and "Hardest" not in shown


def test_a_sweep_over_files_lists_the_kl_that_score_logprobs_gives():
    shutil.copy("q4.gguf", "again.gguf")
    swept = seqtool("eval-ppl", "-m", *DATA, "model=*.gguf", "reference=./original")
    assert swept.code == 0, swept.stderr
    expected = json.loads(Path("run/1/results.json").read_text())["overall"]["reference"]
    assert swept.stdout.rpartition("KL")[2].count(f"{expected['kl']:.6f}") == 2

    scored = seqtool("score-logprobs", *DATA, "model=q4.gguf", "reference=./original")
    assert scored.code == 0, scored.stderr
    found = json.loads(Path("run/run.json").read_text())["summary"]["reference"]
    assert found.keys() == expected.keys()
    assert all(found[key] == pytest.approx(expected[key]) for key in found)
    assert 'id="percentiles"' in Path("run/report.html").read_text()

"""`model.quantize` scores as bitsandbytes' own layers do, however the examples are batched."""

import json
import shutil
import subprocess
import sys

import pytest
import torch

from seqtool import ConfigError, Scorer
from tests import bnb, field, hybrids, models, reference
from tests.cli import seqtool

DATA = f"+data={field.DOCS}"
_DRAWN = torch.randint(3, 97, (3, 20), generator=torch.Generator().manual_seed(0)).tolist()
ROWS = [_DRAWN[0], _DRAWN[0][:9] + _DRAWN[1][:4], _DRAWN[2]]  # The first two share a prefix.


def assert_scores_as(scorer, model):
    lines = scorer.score({"input_ids": ids} for ids in ROWS)
    for ids, line in zip(ROWS, lines, strict=True):
        expected = reference.log_probs(model, ids)
        assert line["token_logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)


def succeed(*arguments):
    outcome = seqtool(*arguments)
    assert outcome.code == 0, outcome.stderr
    return outcome


def result(folder):
    return json.loads((folder / "results.json").read_text())


@pytest.mark.parametrize("quantize", ["nf4", "int8"])
@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen3_5_text", "granitemoehybrid"])
def test_packed_rows_score_as_each_does_alone_in_bitsandbytes(name, quantize, tmp_path):
    model = hybrids.tiny(name) if name in hybrids.SETTINGS else models.tiny(name)
    if name == "llama":  # These outliers would make LLM.int8 treat a column apart for all tokens.
        model.model.layers[0].input_layernorm.weight.data[:4] = 5
    model.save_pretrained(tmp_path)
    scorer = Scorer.from_pretrained(tmp_path, quantize=quantize)
    assert {"tiled_head", "packed", "shared_prefixes"} <= set(scorer.fast_paths)
    quantised = bnb.quantised(tmp_path, quantize)
    assert_scores_as(scorer, quantised)
    cost = reference.log_probs(quantised, ROWS[0]) - reference.log_probs(model, ROWS[0])
    assert abs(cost).max() > 1e-3


def test_a_layer_whose_parent_reads_its_weight_stays_as_it_is(tmp_path):
    models.tiny("mamba").save_pretrained(tmp_path)
    scorer = Scorer.from_pretrained(tmp_path, quantize="int8")
    skipped = ["lm_head", "dt_proj"]
    assert_scores_as(scorer, bnb.quantised(tmp_path, "int8", llm_int8_skip_modules=skipped))


def test_a_cpu_with_bf16_instructions_repacks_nothing(tmp_path, monkeypatch):
    models.tiny("llama", hidden_size=64, intermediate_size=64).save_pretrained(tmp_path)
    expected = bnb.quantised(tmp_path, "nf4")
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    assert_scores_as(Scorer.from_pretrained(tmp_path, quantize="nf4"), expected)


@pytest.mark.parametrize("quantize", ["nf4", "int8"])
def test_a_cpu_multiplies_in_fp32_under_autocast_too(quantize, tmp_path):
    models.tiny("llama").save_pretrained(tmp_path)
    model = Scorer.from_pretrained(tmp_path, quantize=quantize, device="cpu").model
    layer = model.model.layers[0].mlp.up_proj
    states = torch.randn(5, layer.in_features, generator=torch.Generator().manual_seed(0))
    expected = layer(states)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(layer(states), expected)


def test_importing_it_fetches_no_kernel(tmp_path):
    """A stand-in for the `kernels` package notes each call, and the CPU claims bf16."""
    (tmp_path / "kernels.py").write_text("def get_kernel(*_, **__): print('fetched')")
    script = f"""
import ctypes, sys
sys.path.insert(0, {str(tmp_path)!r})
from seqtool.engine.bitsandbytes import import_without_downloads
ctypes.CDLL.has_avx512bf16_cpu = lambda library: True
import_without_downloads()
import bitsandbytes, kernels
print(bitsandbytes.backends.cpu.ops.gemm_4bit_forward_kernel)
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (ended.stdout, ended.stderr) == ("None\n", "")


def test_experts_that_stay_unquantised_are_named_or_refused(tmp_path, caplog):
    hybrids.tiny("qwen3_next").save_pretrained(tmp_path / "few")
    Scorer.from_pretrained(tmp_path / "few", quantize="nf4")
    assert "cannot quantise stacked experts" in caplog.text
    models.tiny("mixtral").save_pretrained(tmp_path / "most")
    with pytest.raises(ConfigError, match=r"stacked experts, which are 8\d% of the weights"):
        Scorer.from_pretrained(tmp_path / "most", quantize="nf4")


@pytest.mark.parametrize("quantize", ["nf4", "int8"])
def test_weights_of_another_shape_are_still_refused(quantize, tmp_path):
    model = models.tiny("llama")
    model.config.intermediate_size = 64
    model.save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match="6 tensors of another shape"):
        Scorer.from_pretrained(tmp_path, quantize=quantize)


def test_a_sweep_and_a_reference_both_tell_what_four_bits_cost(tmp_path):
    base = field.models() / "base"
    command = ["eval-ppl", f"model={base}", DATA]
    succeed(*command, "-m", "model.quantize=null,nf4", f"output.dir={tmp_path / 'sweep'}")
    original, rounded = (result(folder) for folder in sorted(tmp_path.glob("sweep/[0-9]*")))
    assert "quantize" not in original["provenance"]["model"]
    assert rounded["provenance"]["model"]["quantize"] == "nf4"
    assert "bitsandbytes" in rounded["provenance"]["versions"]
    assert "(nf4)" in succeed("compare", tmp_path / "sweep").stdout

    judged = [*command, f"reference={base}", f"output.dir={tmp_path / 'judged'}"]
    assert "(nf4)" in succeed(*judged, "model.quantize=nf4").stderr
    overall = result(tmp_path / "judged")["overall"]
    assert overall["loss"] == pytest.approx(rounded["overall"]["loss"], abs=1e-6)
    assert overall["reference"]["loss"] == pytest.approx(original["overall"]["loss"], abs=1e-6)
    assert overall["reference"]["kl"] > 1e-4

    assert "model.quantize: was nf4, is now None" in seqtool(*judged).stderr
    both = ["model.quantize=nf4", "reference.quantize=nf4"]
    assert "reference.quantize: was None, is now nf4" in seqtool(*judged, *both).stderr
    succeed(*judged, *both, "output.overwrite=true")
    assert result(tmp_path / "judged")["overall"]["reference"]["kl"] < 1e-9


def test_what_cannot_be_quantised_is_refused(tmp_path, monkeypatch):
    def refusal(model, *more):
        command = ["eval-ppl", f"model={model}", DATA, f"output.dir={tmp_path / 'out'}"]
        outcome = seqtool(*command, "model.quantize=nf4", *more)
        assert outcome.code == 2, outcome.stderr
        return " ".join(outcome.stderr.split())

    base = field.models() / "base"
    assert "model.init=random has none" in refusal(base, "model.init=random")
    saved = shutil.copytree(base, tmp_path / "saved")
    bnb.quantised(base, "nf4").save_pretrained(saved)
    assert "it is quantised already" in refusal(saved)
    monkeypatch.setattr("bitsandbytes.supported_torch_devices", {"cuda"})
    assert "cannot run nf4 on cpu" in refusal(base)
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    assert "seqtool[bnb]" in refusal(base)

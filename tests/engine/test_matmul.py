"""The rule that chooses the CPU's kernels, and their products against fp64."""

import os
import subprocess
import sys

import pytest
import torch

from seqtool.engine import matmul
from seqtool.engine.head.logits import LinearLogits
from seqtool.engine.matmul import OVERRIDE, CpuKernels, choose_kernels
from seqtool.engine.precision import choose_precision
from seqtool.errors import ConfigError

CPU = torch.device("cpu")
CPUS = {
    "zen 3": "sse4a avx2",
    "zen 5": "sse4a avx2 avx512_f avx512_bf16",
    "skylake": "avx2 avx512_f",
    "sapphire rapids": "avx2 avx512_f avx512_bf16 amx_bf16 avx512_fp16",
    "arm": "neon",
}


@pytest.fixture
def environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    return os.environ


@pytest.mark.parametrize(
    "cpu, precision, asked, expected",
    [
        ("zen 3", "fp32", "", ""),
        ("zen 3", "bf16", "auto", "upcast"),
        ("zen 3", "amp_fp16", "", "upcast"),
        ("zen 5", "fp32", "", "onednn"),
        ("zen 5", "bf16", "", "onednn bf16_head"),
        ("zen 5", "amp_bf16", "", "onednn bf16_head"),
        ("zen 5", "fp16", "", "onednn upcast"),
        ("skylake", "fp32", "", ""),
        ("skylake", "bf16", "", "upcast"),
        ("sapphire rapids", "fp32", "", ""),
        ("sapphire rapids", "bf16", "", "bf16_head"),
        ("sapphire rapids", "fp16", "", ""),
        ("arm", "bf16", "", ""),
        ("zen 5", "bf16", "default", ""),
        ("zen 3", "fp32", "onednn", "onednn"),
        ("zen 3", "bf16", "onednn", "onednn upcast"),
        ("zen 3", "bf16", "bf16", "bf16_head"),
        ("zen 3", "fp32", "bf16", ""),
    ],
)
def test_the_rule(monkeypatch, environment, cpu, precision, asked, expected):
    found = dict.fromkeys(CPUS[cpu].split(), True)
    found["architecture"] = "arm64" if cpu == "arm" else "x86_64"
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: found)
    monkeypatch.setattr(torch.backends.mkl, "is_available", lambda: cpu != "arm")
    environment[OVERRIDE] = asked
    precision = choose_precision(precision, CPU)
    assert choose_kernels(CPU, precision).names() == expected.split()
    assert choose_kernels(torch.device("cuda"), precision).names() == []


def test_torch_knows_the_instructions_that_the_rule_asks_for():
    known = torch.cpu.get_capabilities()
    if "sse2" not in known:
        pytest.skip("needs an x86 CPU")
    assert known["architecture"] == "x86_64"
    assert {*CPUS["zen 5"].split(), *CPUS["sapphire rapids"].split(), "amx_fp16"} <= set(known)


def test_an_override_that_cannot_hold_is_refused(monkeypatch, environment):
    fp32 = choose_precision("fp32", CPU)
    environment[OVERRIDE] = "mkl"
    with pytest.raises(ConfigError, match="must be auto, default, onednn or bf16, not 'mkl'"):
        choose_kernels(CPU, fp32)
    environment[OVERRIDE] = "onednn"
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    with pytest.raises(ConfigError, match="has no oneDNN"):
        choose_kernels(CPU, fp32)


def laid_out(rows, columns, layout):
    if layout == "transposed":
        return torch.randn(columns, rows).T
    return torch.randn(rows, columns + 3 * (layout == "gaps"))[:, :columns]


@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (5, 48, 32), (16, 1, 16), (272, 160, 384), (259, 7, 33)]
)
@pytest.mark.parametrize("left_layout", ["rows", "transposed", "gaps"])
@pytest.mark.parametrize("right_layout", ["rows", "transposed", "gaps"])
def test_a_product_in_any_layout(capfd, shape, left_layout, right_layout):
    torch.manual_seed(0)
    left, right = laid_out(*shape[:2], left_layout), laid_out(*shape[1:], right_layout)
    bias = laid_out(shape[2], 1, "gaps")[:, 0]
    with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
        found = CpuKernels(onednn=True, every_size=True).product(left, right, bias)
    exact = left.double() @ right.double() + bias
    torch.testing.assert_close(found.double(), exact, atol=1e-6 * shape[1], rtol=1e-6)
    log = capfd.readouterr().out
    assert "inner_product" in log
    assert ",ref:" not in log


MANY_LENGTHS = """
import resource, torch
from seqtool.engine.matmul import choose_kernels, onednn_product
from seqtool.engine.precision import Precision

choose_kernels(torch.device("cpu"), Precision.of_weights(torch.float32))
rows, matrix = torch.ones(1000, 128), torch.ones(192, 128).T
for lengths in (range(1000, 800, -1), range(800, 100, -1)):
    for length in lengths:
        onednn_product(rows[:length], matrix)
    print(int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_grow_with_the_number_of_batch_lengths():
    env = {k: v for k, v in os.environ.items() if "CACHE_CAPACITY" not in k} | {OVERRIDE: "onednn"}
    output = subprocess.check_output([sys.executable, "-c", MANY_LENGTHS], env=env, text=True)
    early, late = map(int, output.split())
    assert late - early < 50e6  # 400 MB with the caches at their own sizes


def logits_near_minus_100(kernels, dtype=torch.bfloat16):
    torch.manual_seed(0)
    hidden, weight = torch.randn(40, 96) + 1, torch.randn(300, 96) / 4 - 1
    hidden, weight = hidden.to(dtype), weight.to(dtype)
    logits = LinearLogits(hidden, weight, kernels=kernels)
    found = logits.tile(slice(40), slice(300), logits.buffer(40 * 300))
    return float((found - hidden.double() @ weight.double().T).abs().max())


def test_onednn_is_closer_than_the_default_on_large_logits():
    ours = logits_near_minus_100(CpuKernels(onednn=True, every_size=True), torch.float32)
    assert ours < logits_near_minus_100(CpuKernels(), torch.float32) * 0.75


def test_bf16_instructions_do_not_round_the_logits():
    assert matmul.can_unround(96)
    assert logits_near_minus_100(CpuKernels(bf16_head=True)) < 1.1e-3  # rounding would move 0.5


def test_a_library_that_rounds_before_it_adds_leaves_the_head_in_fp32(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "addmm_", lambda total, a, b: total.add_(a @ b))
    matmul.can_unround.cache_clear()
    try:
        assert logits_near_minus_100(CpuKernels(bf16_head=True)) < 1e-4
    finally:
        matmul.can_unround.cache_clear()

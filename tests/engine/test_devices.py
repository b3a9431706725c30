"""What is said of a GPU that cannot be used, and the advice that fits one that can."""

import os

import pytest
import torch

from seqtool import ConfigError
from seqtool.engine import devices
from seqtool.engine.attention.kernels import Softmax, _sdpa
from seqtool.engine.precision import choose_precision, narrower_precision, wider_precision

CUDA = torch.device("cuda", 0)
OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 11040)"
OLD_CARD = "CUDA error: no kernel image is available for execution on the device"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Call it with what nvidia-smi lists, and the error that torch's first kernel raises."""

    def set_up(listed, error=None, built=True, available=False):
        def ones(*size, device):
            if device.type == "cuda":
                raise RuntimeError(f"{error}\nCompile with TORCH_USE_CUDA_DSA.")
            return torch.zeros(*size)

        if listed is not None:
            (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{listed}'\n")
            os.chmod(tmp_path / "nvidia-smi", 0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: built)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: available)
        monkeypatch.setattr(torch, "ones", ones)

    return set_up


@pytest.mark.parametrize(
    ("state", "why"),
    [
        ({"built": False}, "built without CUDA"),
        ({"error": OLD_DRIVER}, OLD_DRIVER),
        ({"error": OLD_CARD, "available": True}, OLD_CARD),
    ],
)
def test_one_line_says_why_a_gpu_is_passed_over(machine, caplog, state, why):
    machine("GPU 0: Tesla P100 (UUID: GPU-0)", **state)
    assert devices.choose_device("auto").type == "cpu"
    (line,) = caplog.messages
    assert why in line and "\n" not in line
    with pytest.raises(ConfigError) as refusal:
        devices.choose_device("cuda")
    assert why in str(refusal.value)


def test_a_hidden_gpu_and_apples(machine, monkeypatch, caplog):
    machine("GPU 0: NVIDIA H100 (UUID: GPU-0)")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.choose_device("auto").type == "cpu"
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert devices.choose_device("auto", ranks=2).type == "cpu"
    assert "CUDA_VISIBLE_DEVICES" in caplog.messages[0] and "Apple" in caplog.messages[1]


@pytest.mark.parametrize("listed", [None, "No devices were found"])
def test_nothing_is_said_where_there_is_no_gpu(machine, caplog, listed):
    machine(listed, error="Found no NVIDIA driver")
    assert devices.choose_device("auto").type == "cpu" and caplog.messages == []


@pytest.mark.parametrize(
    ("capability", "auto", "narrower", "wider"),
    [((7, 5), "fp32", "fp16", ["fp32"]), ((8, 0), "bf16", "bf16", ["bf16", "fp32"])],
)
def test_advice_fits_the_card(monkeypatch, capability, auto, narrower, wider):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert choose_precision("auto", CUDA).name == auto
    assert narrower_precision(torch.float32, CUDA) == [f"precision={narrower}"]
    assert wider_precision(torch.float16, CUDA) == [f"precision={name}" for name in wider]
    assert narrower_precision(torch.float16, CUDA) == wider_precision(torch.float32, CUDA) == []


def test_off_the_cpu_sdpa_gets_no_grouped_heads(monkeypatch):
    calls = []
    monkeypatch.setattr(
        "torch.nn.functional.scaled_dot_product_attention",
        lambda query, key, *_, enable_gqa=False, **__: calls.append((key.shape[1], enable_gqa)),
    )
    for device in ("cpu", "meta"):
        query, key = (torch.empty(1, heads, 5, 8, device=device) for heads in (4, 2))
        _sdpa(query, key, key, query[0, 0, :, :5], Softmax())
    assert calls == [(2, True), (4, False)]


def test_a_named_gpu_is_made_current_but_not_for_a_python_caller(monkeypatch):
    made_current = []
    monkeypatch.setattr(devices, "_try_out", lambda device: None)
    monkeypatch.setattr(torch.cuda, "set_device", made_current.append)
    second = torch.device("cuda", 1)
    assert devices.find_device("cuda:1") == second and made_current == []
    assert devices.choose_device("cuda:1") == second and made_current == [second]

"""Run fused attention on the CPU, with gradients, and plant faults in it."""

import warnings
from functools import cache

import torch
from torch.nn.attention import flex_attention as flex

from seqtool.engine import compiling, fused_layers, row_kernels
from seqtool.engine.attention import kernels

# As Inductor words it, for head size 256 on an A10.
TOO_LARGE = (
    "No valid triton configs. OutOfMemoryError: out of resource: triton_tem_fused_0 "
    "Required: 114688 Hardware limit:101376 Reducing block sizes or `num_stages` may help."
)


def too_large(*unused):
    raise RuntimeError(TOO_LARGE)


def offer(monkeypatch, path="fused_attention"):
    """FlexAttention's uncompiled form has a backward pass, which torch refuses only by name."""
    monkeypatch.setattr(compiling, "compiles_on", lambda device: True)
    monkeypatch.setenv(compiling.OVERRIDE, path)
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)
    warnings.filterwarnings("ignore", "flex_attention called without torch.compile")


def on_query_gradient(monkeypatch, hook):
    """`hook(gradient, kernel_options)` runs inside the fused kernel's backward pass."""

    def attend(query, *others, **options):
        query = query.clone()
        if query.requires_grad:
            query.register_hook(lambda gradient: hook(gradient, options["kernel_options"]))
        return flex.flex_attention(query, *others, **options)

    monkeypatch.setattr(kernels, "_flex_attention", lambda compiled: attend)


def compile_with(monkeypatch, compile_backward):
    """The product's own `torch.compile` call, with a back end that can fail in backward."""
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    def backward(graph, inputs):
        compile_backward()
        return make_boxed_func(graph.forward)

    backend = aot_autograd(
        fw_compiler=lambda graph, inputs: make_boxed_func(graph.forward), bw_compiler=backward
    )
    real = torch.compile
    torch.compiler.reset()
    with monkeypatch.context() as patch:
        patch.setattr(torch, "compile", lambda f, **options: real(f, backend=backend, **options))
        kernel = kernels._flex_attention.__wrapped__(True)
    monkeypatch.setattr(kernels, "_flex_attention", lambda compiled: kernel)


def trace_row_kernels(monkeypatch):
    """The product's own `torch.compile` call for the fused layers, without Inductor's slow part."""
    real = torch.compile

    @cache
    def traced(kernel):
        with monkeypatch.context() as patch:
            patch.setattr(
                torch, "compile", lambda f, options, **rest: real(f, backend="eager", **rest)
            )
            return row_kernels.compiled_by_rows.__wrapped__(kernel)

    monkeypatch.setattr(fused_layers, "compiled_by_rows", traced)

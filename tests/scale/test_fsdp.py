"""FSDP on two gloo ranks: two dtypes in a layer, every kind of file, and what a rank holds."""

import os
import re
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import models
from tests.cli import seqtool, write_jsonl
from tests.ranks import in_ranks
from tests.scale import cases
from tests.scale.launch import succeeds
from tests.training import plain

EXPERTS = {"num_experts_per_tok": 2, "head_dim": 8}
TWO_DTYPES = {
    "ernie4_5_moe": ("bf16", plain.ERNIE),
    "hunyuan_v1_moe": ("bf16", {"num_experts": 4, "moe_topk": 2, **EXPERTS}),
    "gpt_oss": ("fp16", {"num_local_experts": 4, **EXPERTS}),
}
# About 26 million weights each, stored in bf16. Experts are merged as they load, and so copied.
LARGE = {"hidden_size": 256, "num_hidden_layers": 32, "initializer_range": 0.02}
LARGE_MODELS = {
    "llama": {**LARGE, "intermediate_size": 768},
    "mixtral": {**LARGE, "intermediate_size": 192, "num_local_experts": 4},
}


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("data") / "pairs.jsonl", plain.pairs())


def alone_and_sharded(folder, *command):
    """The folders of the same command in one process, and under FSDP."""
    one, two = folder / "one", folder / "two"
    outcome = seqtool(*command, f"output.dir={one}")
    assert outcome.code == 0, outcome.stderr
    assert "is off" not in succeeds(2, *command, f"output.dir={two}", "parallel=fsdp").stderr
    return one, two


def exported(run):
    return load_file(next((run / "model").glob("*.safetensors")))


@pytest.mark.parametrize("name", TWO_DTYPES)
def test_layers_with_two_dtypes_score_as_on_one_rank(name, tmp_path):
    precision, settings = TWO_DTYPES[name]
    models.tiny(name, **settings).save_pretrained(tmp_path / "model")
    data = write_jsonl(tmp_path / "rows.jsonl", cases.documents(9, 20, 30))
    # One row to a batch on either rank count, so that even 16 bits round alike.
    settings = [f"model={tmp_path / 'model'}", f"precision={precision}", "collator.max_tokens=8"]
    runs = alone_and_sharded(tmp_path, "score-logprobs", f"data={data}", *settings)
    cases.assert_same_scores(*runs)


def _engine(rank, folder, precision="bf16"):
    from seqtool.config import Config, ModelConfig, ParallelConfig, PrecisionConfig
    from seqtool.engine.precision import choose_precision
    from seqtool.models.resolve import resolve_model
    from seqtool.prepare.placement import training_precision
    from seqtool.runtime.world import World
    from seqtool.training.model import load_trainable

    config = Config(ModelConfig(str(folder)), precision=PrecisionConfig(precision))
    config.parallel, cpu = ParallelConfig(shard_weights=True), torch.device("cpu")
    trained = training_precision(choose_precision(precision, cpu), is_adapter=False)
    return load_trainable(resolve_model(config.model), config, trained, cpu, World(rank, 2))


def _gathered_dtypes(rank, folder):
    engine, seen = _engine(rank, folder), {}
    for name, module in engine.backbone.model.named_modules():
        if hasattr(module, "weight"):
            module.register_forward_pre_hook(lambda m, _, n=name: seen.update({n: m.weight.dtype}))
    with engine.backbone.log_probs(engine.filler()) as logprobs:
        logprobs.sum().backward()
    return seen, {weight.dtype for weight in engine.backbone.model.parameters()}


def test_training_gathers_16_bits_but_keeps_routers_and_shards_in_fp32(tmp_path):
    start = plain.save_model(tmp_path / "start", "ernie4_5_moe", **plain.ERNIE)
    for gathered, stored in in_ranks(2, _gathered_dtypes, start):
        assert gathered.pop("model.layers.1.mlp.gate") == torch.float32
        assert set(gathered.values()) == {torch.bfloat16} and stored == {torch.float32}


@pytest.mark.parametrize(
    ("name", "precision", "settings"),
    [
        ("llama", "bf16", {"tie_word_embeddings": True}),
        ("gpt_oss", "fp16", TWO_DTYPES["gpt_oss"][1]),  # its norms stay in fp32
        (
            "xglm",
            "bf16",
            {"ffn_dim": 48, "dropout": 0.0, "attention_dropout": 0.0, "init_std": 0.05},
        ),
    ],
)
def test_16_bit_updates_are_near_those_in_fp32(pairs, tmp_path, name, precision, settings):
    start = plain.save_model(tmp_path / "start", name, **settings)
    more = ["train.optimizer=sgd", "train.lr=1e-3", "train.batch_size=3"]
    more += [f"train.valid.all={pairs}", "train.valid_every=1"]
    plain.train(start, pairs, tmp_path / "fp32", *more)
    more += [f"precision={precision}", "parallel=fsdp"]
    succeeds(2, *plain.arguments(start, pairs, tmp_path / "low", *more))
    before, low, full = (
        torch.nn.utils.parameters_to_vector(plain.load(folder).parameters())
        for folder in (start, tmp_path / "low" / "model", tmp_path / "fp32" / "model")
    )
    assert 0 < (low - full).norm() < 0.1 * (full - before).norm()


def _read_an_fp32_weight_from_outside():
    from transformers.models.llama import modeling_llama as llama

    llama.LlamaPreTrainedModel._keep_in_fp32_modules_strict = ["down_proj"]
    llama.LlamaMLP.forward = lambda self, states: torch.nn.functional.linear(
        self.act_fn(self.gate_proj(states)) * self.up_proj(states), self.down_proj.weight
    )


def test_a_layer_that_reads_an_fp32_weight_without_calling_its_module(pairs, tmp_path, monkeypatch):
    monkeypatch.setenv("SEQTOOL_CPU_KERNELS", "default")  # others apply only to a module's call
    start = plain.save_model(tmp_path / "start")
    more = [*plain.FOUR_STEPS, "precision=bf16", "parallel=fsdp", f"train.valid.all={pairs}"]
    more += ["train.valid_every=1", "train.activation_checkpointing=true"]
    succeeds(2, *plain.arguments(start, pairs, tmp_path / "usual", *more))
    faults = dict.fromkeys([0, 1], _read_an_fp32_weight_from_outside)
    succeeds(2, *plain.arguments(start, pairs, tmp_path / "reading", *more), faults=faults)
    plain.assert_same_run(tmp_path / "reading", tmp_path / "usual")


@pytest.fixture(scope="module", params=LARGE_MODELS)
def large(request, tmp_path_factory):
    """The folders of a large model and of a small one of its kind, and the large one's size."""
    root = tmp_path_factory.mktemp("large")
    model = models.tiny(request.param, **LARGE_MODELS[request.param]).bfloat16()
    model.save_pretrained(root / "large")
    models.tiny(request.param).bfloat16().save_pretrained(root / "small")
    return root / "large", root / "small", model.num_parameters()


def private_bytes():
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@contextmanager
def sampled(values):
    done = threading.Event()

    def sample():
        while not done.wait(0.001):
            values.append(private_bytes())

    thread = threading.Thread(target=sample)
    thread.start()
    yield
    done.set()
    thread.join()


def _memory(rank, large, small):
    from seqtool.cli.process import reuse_freed_memory

    reuse_freed_memory(sharded=True)  # as the command line does
    # On some CPUs oneDNN compiles kernels for the self-check. They take some 20 MB whatever the
    # model's size, which here would pass for a fifth of the weights.
    os.environ["SEQTOOL_CPU_KERNELS"], torch.backends.mkldnn.enabled = "default", False
    _engine(rank, small)  # so that what is imported on first use does not count
    before, samples = private_bytes(), []
    with sampled(samples):
        engine = _engine(rank, large)
    saved = []
    with (
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
        engine.backbone.log_probs(engine.filler()) as logprobs,
    ):
        storages = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in saved}
        logprobs.sum().backward()
    return max(samples) - before, sum(storages.values())


def test_no_rank_holds_the_whole_model(large):
    *folders, weights = large
    for loading, for_backward in in_ranks(2, _memory, *folders):
        print(f"loading {loading / (4 * weights):.0%}, for backward {for_backward / weights:.3f}")
        assert 0.4 < loading / (4 * weights) < 0.7
        assert 0 < for_backward / weights < 0.3


@pytest.mark.parametrize("large", ["llama"], indirect=True)
def test_nor_does_one_that_loads_a_checkpoint(large, tmp_path):
    *folders, weights = large
    data = write_jsonl(tmp_path / "ids.jsonl", [{"input_ids": [4, 5, 6]}])
    for folder in folders:
        plain.train(folder, data, tmp_path / folder.name, "train.optimizer=sgd")
    checkpoints = [tmp_path / folder.name / "checkpoints/step-000001" for folder in folders]
    for loading, _ in in_ranks(2, _memory, *checkpoints):
        print(f"loading {loading / (4 * weights):.0%}")
        assert 0.4 < loading / (4 * weights) < 0.7


@pytest.mark.parametrize("equal", [True, False])
def test_a_file_with_both_copies_of_a_tied_weight(pairs, tmp_path, equal):
    start = plain.save_model(tmp_path / "start", tie_word_embeddings=True)
    weights = load_file(start / "model.safetensors")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    weights["lm_head.weight"][-1] += 0 if equal else 1  # only the last rank's shard differs
    (start / "model.safetensors").unlink()
    torch.save(weights, start / "pytorch_model.bin")
    command = ["train", f"model={start}", f"data={pairs}", *plain.FOUR_STEPS]
    one, two = map(exported, alone_and_sharded(tmp_path, *command))
    assert ("lm_head.weight" in two) != equal
    torch.testing.assert_close(two, one, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "settings",
    [
        {"use_dora": True, "modules_to_save": ["lm_head", "norm"]},
        {"target_modules": ["q_proj", "v_proj", "lm_head"]},  # its file holds the base's head too
        {"init_lora_weights": "pissa"},  # it rewrites the base as it loads
    ],
    ids=["dora", "head", "pissa"],
)
def test_an_adapter_trains_on_a_sharded_base(pairs, tmp_path, settings):
    from peft import LoraConfig, get_peft_model

    base = plain.load(plain.save_model(tmp_path / "base"))
    adapter = get_peft_model(
        base, LoraConfig(**{"target_modules": ["q_proj", "v_proj"]} | settings)
    )
    adapter.save_pretrained(tmp_path / "start")
    stored = load_file(tmp_path / "start" / "adapter_model.safetensors")
    stored = {name: weight + 0.1 * torch.randn_like(weight) for name, weight in stored.items()}
    save_file(stored, tmp_path / "start" / "adapter_model.safetensors")
    command = ["train", f"model={tmp_path / 'start'}", f"data={pairs}", *plain.FOUR_STEPS]
    one, two = tmp_path / "one", tmp_path / "two"
    assert seqtool(*command, "train.freeze=[v_proj]", f"output.dir={one}").code == 0
    succeeds(2, *command, "train.freeze=[v_proj]", f"output.dir={two}", "parallel=fsdp")
    assert any("v_proj" in name for name in exported(two))
    torch.testing.assert_close(exported(two), exported(one), atol=1e-5, rtol=0)

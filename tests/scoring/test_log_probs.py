"""`Scorer.log_probs` against full logits, in the ways that a training loop calls it."""

import copy
from functools import partial

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    checkpoint_wrapper,
)
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import seqtool
from seqtool.engine.head import gradients
from tests import models
from tests.ranks import in_ranks

NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}


def rollouts(seed=0, rows=5):
    """Two prompts, padded on the left, and completions padded on the right. One has a hole."""
    draw = torch.Generator().manual_seed(seed)
    ids = torch.randint(3, 97, (rows, 24), generator=draw)
    ids[1:, :13] = ids[1, :13].clone()
    real = torch.arange(24) < torch.randint(15, 25, (rows, 1), generator=draw)
    real[0, :4] = real[1:, :1] = real[-1, 13] = False
    scored = (torch.arange(24) >= 11).expand(rows, 24).clone()
    scored[0] = True
    return ids.masked_fill(~real, -1), real.long(), scored


def plain(model, ids, real, scored, temperature=1.0, entropy=False):
    logprobs, entropies = torch.zeros(2, *ids.shape).unbind()
    logprobs, entropies = logprobs.clone(), entropies.clone()
    for row in range(len(ids)):
        (places,) = real[row].nonzero().T
        logits = model(input_ids=ids[row, places][None], use_cache=False).logits[0, :-1]
        whole = (logits.float() / temperature).log_softmax(1)
        logprobs[row, places[1:]] = whole.gather(1, ids[row, places[1:], None])[:, 0]
        entropies[row, places[1:]] = -(whole.exp() * whole.clamp(min=-1e30)).sum(1)
    return (logprobs * scored, entropies * scored) if entropy else logprobs * scored


def step(model, log_probs):
    """Several calls with a plain forward between them, and one backward at the end."""
    first, entropies = log_probs(*rollouts(0), temperature=0.7, entropy=True)
    between = model(input_ids=torch.tensor([[5, 6, 7]]), use_cache=False).logits[0, -1, 9]
    second = log_probs(*rollouts(1))
    factors = torch.linspace(-1, 2, first.numel()).view_as(first)
    (((first + second + entropies) * factors).sum() / 64 + between / 8).backward()
    grads = {name: w.grad for name, w in model.named_parameters() if w.requires_grad}
    return [first, second, entropies, *grads.values()]


def traces(model):
    keys = ("_forward_hooks", "_forward_pre_hooks", "_modules", "_parameters")
    modules = [
        {k: [*map(id, v.values())] if k in keys else id(v) for k, v in vars(module).items()}
        for module in model.modules()
    ]
    return modules, model.config._attn_implementation


def assert_equals_plain(model, change=lambda model: None, **options):
    twin = copy.deepcopy(model)
    change(model)
    scorer = seqtool.Scorer(model, **options)
    before = traces(model)
    found, expected = step(model, scorer.log_probs), step(twin, partial(plain, twin))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
    assert max(each.abs().max() for each in expected[3:]) > 1e-2
    assert traces(model) == before
    return scorer


@pytest.mark.parametrize(
    "options", [{}, {"max_tokens": 20, "chunk_size": 3}, {"collator": "padded"}]
)
@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma2", "mixtral", "bloom"])
def test_values_and_gradients(name, options):
    assert_equals_plain(models.tiny(name), **options)


def by_transformers(reentrant, model):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})


def by_wrapper(kind, model):
    layers = model.transformer.h
    for index, layer in enumerate(layers):
        layers[index] = checkpoint_wrapper(layer, kind)


@pytest.mark.parametrize("kernels", ["default", "onednn"])
@pytest.mark.parametrize(
    "change",
    [
        *(partial(by_transformers, reentrant) for reentrant in (False, True)),
        *(partial(by_wrapper, kind) for kind in CheckpointImpl),
    ],
)
def test_activation_checkpointing(change, kernels, monkeypatch):
    monkeypatch.setenv("SEQTOOL_CPU_KERNELS", kernels)
    scorer = assert_equals_plain(models.tiny("gpt2", **NO_DROPOUT).train(), change, max_tokens=40)
    assert {"shared_prefixes", "fused_activations", "trimmed_last_layer"} <= {*scorer.fast_paths}
    runs = []
    scorer.model.transformer.h[0].ln_1.register_forward_hook(lambda *_: runs.append(1))
    values = scorer.log_probs(*rollouts())
    forward = len(runs)
    values.sum().backward()
    assert len(runs) == 2 * forward


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_that_cannot_be_followed_is_refused(reentrant):
    model = models.tiny("llama")
    scorer, mlp = seqtool.Scorer(model), model.model.layers[0].mlp
    mlp.forward = partial(checkpoint, mlp.forward, use_reentrant=reentrant)
    before = traces(model)
    with pytest.raises(seqtool.ConfigError, match="gradient_checkpointing_enable"):
        scorer.log_probs(*rollouts())
    assert traces(model) == before


@pytest.mark.parametrize("modules", ["all-linear", ["q_proj", "lm_head"]])
def test_lora_with_checkpointing(modules):
    settings = LoraConfig(r=2, target_modules=modules, init_lora_weights=False, lora_alpha=1)
    model = get_peft_model(models.tiny("llama"), settings).train()
    assert_equals_plain(model, partial(by_transformers, False))


def test_a_token_that_the_head_forbids():
    model = models.tiny("phi")
    model.lm_head.bias.data[:3] = -torch.inf
    assert "tiled_head" in assert_equals_plain(model).fast_paths


@pytest.mark.parametrize("checkpointing", [False, True])
def test_autocast_is_as_near_to_fp32_as_the_plain_loops(checkpointing):
    def run(fast, low):
        model = models.tiny("llama").train()
        if checkpointing:
            model.gradient_checkpointing_enable()
        call = seqtool.Scorer(model).log_probs if fast else partial(plain, model)
        found = step(model, torch.autocast("cpu", torch.bfloat16, enabled=low)(call))
        assert found[0].dtype == torch.float32
        return torch.cat([v.flatten() for v in found[:3]]), torch.cat(
            [g.flatten() for g in found[3:]]
        )

    for exact, theirs, ours in zip(
        run(False, False), run(False, True), run(True, True), strict=True
    ):
        assert 0.1 < (ours - exact).norm() / (theirs - exact).norm() < 1.5


def test_the_self_check_leaves_gradients_hooks_and_random_numbers_alone():
    model, calls = models.tiny("llama"), []
    weight, scorer = model.lm_head.weight, seqtool.Scorer(model)
    weight.grad = torch.ones_like(weight)
    weight.register_post_accumulate_grad_hook(calls.append)
    state = torch.get_rng_state()
    scorer.log_probs(*rollouts())
    assert not calls and (weight.grad == 1).all() and torch.equal(state, torch.get_rng_state())
    assert [w for w in model.parameters() if w.grad is not None] == [weight]


def test_a_path_with_a_wrong_gradient_is_switched_off(monkeypatch, caplog):
    backward = gradients._Tiled.backward
    wrong = staticmethod(lambda *given: (backward(*given)[0] * 1.01, *backward(*given)[1:]))
    monkeypatch.setattr(gradients._Tiled, "backward", wrong)
    assert "tiled_head" not in assert_equals_plain(models.tiny("llama")).fast_paths
    assert "tiled_head is off" in caplog.text


def test_a_prompt_is_computed_once_and_no_logits_are_made():
    model, seen = models.tiny("llama", max_position_embeddings=2048), []
    ids = torch.randint(3, 97, (8, 1700), generator=torch.Generator().manual_seed(0))
    ids[:, :1000], ids[:, 1000] = ids[0, :1000].clone(), torch.arange(8)
    scorer, scored = seqtool.Scorer(model), (torch.arange(1700) >= 1000).expand(8, -1)
    scorer.log_probs(ids[:1, :4])
    model.register_forward_hook(lambda m, _, out: seen.append(out.logits.numel()))
    model.model.norm.register_forward_hook(lambda m, _, out: seen.append(out.shape[1]))
    scorer.log_probs(ids, loss_mask=scored)
    assert seen == [1000 + 8 * 699, 0]


def test_dropout_follows_the_models_mode_and_no_grad_is_heeded():
    model = models.tiny("gpt2", resid_pdrop=0.5)
    scorer = seqtool.Scorer(model.train())
    with torch.no_grad():
        assert not torch.equal(scorer.log_probs(*rollouts()), scorer.log_probs(*rollouts()))
    with torch.inference_mode():
        found = seqtool.Scorer(model.eval()).log_probs(*rollouts())
    assert not found.requires_grad
    torch.testing.assert_close(found, plain(model, *rollouts()), atol=1e-5, rtol=0)


def _under_ddp(rank, reentrant):
    """Rank 1's second step has no target, and the ranks make unequal numbers of batches."""
    model, twin = models.tiny("llama").train(), models.tiny("llama")
    by_transformers(reentrant, model)
    ddp = DistributedDataParallel(model)
    scorer = seqtool.Scorer(ddp, max_tokens=20)

    def batch(rank, number):
        ids, real, scored = rollouts(2 * number + rank, 3 + 2 * rank)
        return ids, real, scored & ((rank, number) != (1, 2))

    for numbers in ([0, 1], [2]):
        model.zero_grad(), twin.zero_grad()
        with ddp.no_sync():
            scorer.log_probs(*batch(rank, 3)).mean().backward()
        sum(scorer.log_probs(*batch(rank, number)).mean() for number in numbers).backward()
        for each, number in ((each, number) for each in (0, 1) for number in (3, *numbers)):
            (plain(twin, *batch(each, number)).mean() / 2).backward()
        found, expected = ([w.grad for w in each.parameters()] for each in (model, twin))
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
    return ddp.module is model and max(each.abs().max() for each in expected) > 1e-2


@pytest.mark.parametrize("reentrant", [False, True])
def test_ddp_averages_the_gradients(reentrant):
    assert in_ranks(2, _under_ddp, reentrant) == [True, True]


def _sharded(rank):
    from torch.distributed.fsdp import fully_shard

    model = models.tiny("llama")
    scorer = seqtool.Scorer(model)
    fully_shard(model)
    with pytest.raises(seqtool.ConfigError, match="whose weights are sharded"):
        scorer.log_probs(*rollouts())


def test_a_sharded_model_is_refused():
    in_ranks(2, _sharded)


IDS = torch.tensor([[5, 6, 7, 8]])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((IDS[0],), r"must be integers \[B, T\], not int64 \[4\]"),
        ((IDS.float(),), "must be integers"),
        (([[5, 6], [7]],), "input_ids must be a tensor"),
        ((IDS * 14,), r"input_ids\[0, 2\] is 98, outside the model's 0 to 96"),
        ((IDS, torch.tensor([[1, 1, 2, 2]])), r"attention_mask\[0, 2\] is 2"),
        ((IDS, None, torch.tensor([[0, 1, 0.5, 1]])), r"loss_mask\[0, 2\] is 0.5"),
        ((IDS, None, torch.ones(1, 3)), "is not shifted"),
        ((IDS.repeat(1, 5),), "Row 0 has 19 tokens before its last target, and the model takes 16"),
        ((IDS, None, None, 0), "temperature must be a number above 0"),
    ],
)
def test_bad_input_is_named(arguments, cause):
    scorer = seqtool.Scorer(models.tiny("llama", max_position_embeddings=16))
    with pytest.raises(seqtool.SeqtoolError, match=cause):
        scorer.log_probs(*arguments)


def adapt_head(model):
    get_peft_model(model, LoraConfig(target_modules=["lm_head"]))


@pytest.mark.parametrize("change", [torch.nn.Module.bfloat16, adapt_head])
def test_a_model_that_has_changed_is_refused(change):
    scorer = seqtool.Scorer(models.tiny("llama"))
    change(scorer.model)
    with pytest.raises(seqtool.ConfigError, match="Make a new Scorer"):
        scorer.log_probs(IDS)
    for method in (scorer.score, scorer.perplexity):
        with pytest.raises(seqtool.ConfigError, match="Make a new Scorer"):
            method([{"input_ids": [3, 4, 5]}])

"""Two real ranks under torchrun. All cases share one launch, as each launch imports torch anew."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from tests import vision_models
from tests.cli import TORCHRUN, write_jsonl
from tests.scale.cases import assert_plain_scores
from tests.training import plain
from tests.training.plain import FOUR_STEPS, assert_equals_plain, assert_same_run, metrics, train

ADAMW = ["train.lr=0.003", "train.batch_size=3", "train.steps=5"]
LORA = ["train.lora.rank=2", "train.activation_checkpointing=true", "objective=dpo"]
# A GPU's default: FSDP then gathers a 16-bit base together with its fp32 adapter.
LORA_BF16 = [*FOUR_STEPS, "train.lora.rank=2", "precision=bf16"]
UNEVEN = [[5, 6, 7], [3 + number * 7 % 90 for number in range(201)]]
ONE_GRADIENT = ["train.optimizer=sgd", "train.lr=1", "train.max_grad_norm=null"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory, llama, dropping, longrope, pairs):
    root = tmp_path_factory.mktemp("ranks")
    vision = vision_models.save_tiny_qwen2_vl(root / "vision")
    vision_models.noise(56, 56).save(root / "noise.png")
    turns = [{"role": "user", "content": "<image>What?"}, {"role": "assistant", "content": "Snow."}]
    text = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Hi."}]
    rows = [{"messages": turns, "images": ["noise.png"]}, {"messages": text}]
    chats = write_jsonl(root / "chats.jsonl", rows)
    uneven = write_jsonl(root / "uneven.jsonl", [{"input_ids": row} for row in UNEVEN])

    def case(name, model, *more, data=pairs, **outcome):
        return {"argv": plain.arguments(model, data, root / name, *more), **outcome}

    sweep = ["-m", "objective=sft,dpo", "parallel=data,sp2,fsdp", "collator.max_tokens=24"]
    sweep += [f"train.valid.all.path={pairs}", "train.valid.all.append_eos=true"]
    sweep += ["train.valid_every=2"]
    sweep += ["hydra.sweep.subdir=${objective.name}-${hydra:runtime.choices.parallel}"]
    both = ["parallel=sp2", "parallel.shard_weights=true"]
    stopped = {"fault": "sigterm_in_step_2", "code": 143}
    cases = [
        # First, as only a launch's first failure is printed.
        case("nan", llama, "parallel=fsdp", fault="nan_gradient", code=1),
        case("sweep", llama, *FOUR_STEPS, *sweep),
        case("lora", llama, *FOUR_STEPS, *LORA, "parallel=fsdp"),
        case("lora-bf16", llama, *LORA_BF16, "parallel=fsdp"),
        case("uneven", llama, *ONE_GRADIENT, data=uneven),
        case("both", llama, *FOUR_STEPS, *both, "train.activation_checkpointing=true"),
        case("longrope", longrope, *FOUR_STEPS, "objective=dpo", "parallel=fsdp"),
        case("images", vision, *plain.SGD, "train.steps=2", "parallel=fsdp", data=chats),
        case("unbroken", dropping, *ADAMW, "parallel=fsdp"),
        case("resumed", dropping, *ADAMW, "parallel=fsdp", **stopped),
        case("resumed", dropping, *ADAMW, "parallel=fsdp"),
        case("from-one", llama, *ADAMW, "parallel=fsdp"),
        case("to-one", llama, *ADAMW, "parallel=fsdp", **stopped),
    ]
    train(llama, pairs, root / "from-one", *ADAMW, "train.save_every=3")
    for finished in ("model", "checkpoints/step-000005"):
        shutil.rmtree(root / "from-one" / finished)
    (root / "one-rank.json").write_text(json.dumps(metrics(root / "from-one")))
    launch = [*TORCHRUN, "--nproc-per-node=2", "-m", "tests.training.driver"]
    scoring = ["score-logprobs", f"model={llama}", f"data={uneven}"]
    done = subprocess.run(
        [*launch, json.dumps(cases), root, *scoring],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr[-9000:]
    (root / "stdout").write_text(done.stdout)
    (root / "stderr").write_text(done.stderr)
    return root


def test_two_ranks(runs, llama, longrope, pairs, tmp_path, subtests):
    """One test, so that parallel test workers do not each repeat the launch."""
    check_updates_equal_the_plain_loop(runs, llama, longrope, subtests)
    with subtests.test("images"):
        check_one_rank_has_images_and_the_other_none(runs, tmp_path)
    with subtests.test("2 and 200 targets"):
        check_ranks_weigh_by_their_targets(runs, llama)
    with subtests.test("bf16"):
        check_a_16_bit_base_shards_with_its_adapter(runs, llama, pairs)
    with subtests.test("resume"):
        check_a_signal_to_one_rank_saves_and_the_resume_is_bit_for_bit(runs)
    with subtests.test("rank count"):
        check_another_rank_count_goes_on_with_the_same_batches(runs, llama, pairs)
    with subtests.test("NaN"):
        check_a_nan_gradient_on_one_rank_stops_both(runs)
    with subtests.test("scores"):
        check_scoring_makes_one_folder_and_one_report(runs, llama)


def check_updates_equal_the_plain_loop(runs, llama, longrope, subtests):
    for objective in ("sft", "dpo"):
        for parallel in ("data", "sp2", "fsdp"):
            with subtests.test(objective=objective, parallel=parallel):
                folder = runs / "sweep" / f"{objective}-{parallel}"
                assert_equals_plain(folder, llama, objective)
                loss = plain.sft_loss(plain.load(folder / "model"), None, plain.pairs()).item()
                assert metrics(folder)[-1]["valid/all/loss"] == pytest.approx(loss, abs=1e-5)
    assert_equals_plain(runs / "lora", llama, "dpo", plain.with_lora(llama))
    assert_equals_plain(runs / "both", llama, "sft")
    assert_equals_plain(runs / "longrope", longrope, "dpo")


def check_one_rank_has_images_and_the_other_none(runs, tmp_path):
    train(runs / "vision", runs / "chats.jsonl", tmp_path, *plain.SGD, "train.steps=2")
    for found, expected in zip(metrics(runs / "images"), metrics(tmp_path), strict=True):
        assert found == pytest.approx(expected, rel=1e-5)


def check_ranks_weigh_by_their_targets(runs, llama):
    model = plain.load(llama)
    losses = [model(input_ids=(ids := torch.tensor([row])), labels=ids).loss for row in UNEVEN]
    ((2 * losses[0] + 200 * losses[1]) / 202).backward()
    expected = {name: weight - weight.grad for name, weight in model.named_parameters()}
    found = dict(plain.load(runs / "uneven" / "model").named_parameters())
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


def check_a_16_bit_base_shards_with_its_adapter(runs, llama, pairs):
    train(llama, pairs, runs / "alone-bf16", *LORA_BF16)
    for found, alone in zip(metrics(runs / "lora-bf16"), metrics(runs / "alone-bf16"), strict=True):
        assert found == pytest.approx(alone, rel=4 * torch.finfo(torch.bfloat16).eps)


def check_a_signal_to_one_rank_saves_and_the_resume_is_bit_for_bit(runs):
    saved = sorted(path.name for path in (runs / "resumed" / "checkpoints").iterdir())
    assert saved == ["step-000002", "step-000005"]
    assert_same_run(runs / "resumed", runs / "unbroken")


def check_another_rank_count_goes_on_with_the_same_batches(runs, llama, pairs):
    assert "Resumed after step 3" in (runs / "stderr").read_text()
    assert "Resumed after step 2" in train(llama, pairs, runs / "to-one", *ADAMW).stderr
    unbroken = json.loads((runs / "one-rank.json").read_text())
    for name in ("from-one", "to-one"):
        for found, expected in zip(metrics(runs / name), unbroken, strict=True):
            assert found == pytest.approx(expected, rel=1e-4)


def check_a_nan_gradient_on_one_rank_stops_both(runs):
    # The driver has seen to it that both ranks left with code 1.
    assert "Step 1 has a NaN or infinite gradient" in (runs / "stderr").read_text()
    assert not (runs / "nan" / "model").exists()


def check_scoring_makes_one_folder_and_one_report(runs, llama):
    (folder,) = runs.glob("outputs/*/*")
    assert_plain_scores(folder, plain.load(llama), [{"input_ids": row} for row in UNEVEN])
    assert plain.record(folder, "run.json")["provenance"]["ranks"] == 2
    assert (runs / "stdout").read_text().count("Scores are in") == 1

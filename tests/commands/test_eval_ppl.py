"""eval-ppl and compare through the command line, against plain forward passes."""

import json
import math
import shutil
import statistics
import subprocess
import sys

import pytest

from seqtool.metrics.intervals import t_quantile
from tests import models
from tests.cli import read_jsonl, seqtool, write_jsonl
from tests.metrics.records import jackknife_margin

TEXTS = [
    "Rain fell on the harbour all night.",
    "def add(a, b):\n    return a + b",
    "Zwölf Boxkämpfer jagen Viktor.",
    "for n in range(3): print(n)",
    "The committee will meet again on Tuesday, once the figures are in.",
    "x = [1, 2, 3]",
    "Go.",
]
RECORDS = [
    {"id": f"r{n}", "kind": "code" if n % 2 else "prose", "text": text}
    for n, text in enumerate(TEXTS)
]
SIZES = [len(text.encode()) for text in TEXTS]


def plain_losses(folder):
    """Each text's token losses, one text at a time with full logits."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(folder).eval()
    tokenizer = AutoTokenizer.from_pretrained(folder)
    losses = []
    for text in TEXTS:
        ids = [tokenizer.bos_token_id, *tokenizer.encode(text, add_special_tokens=False)]
        with torch.no_grad():
            logprobs = model(torch.tensor([ids])).logits[0].double().log_softmax(-1)
        losses.append([-logprobs[at, token].item() for at, token in enumerate(ids[1:])])
    return losses


def mean(losses):
    return statistics.fmean(loss for own in losses for loss in own)


def results(folder):
    return json.loads((folder / "results.json").read_text())


def small_tokenizer(size):
    """Byte-level BPE like GPT-2's, but quick to load."""
    from tokenizers import ByteLevelBPETokenizer, Tokenizer
    from transformers import PreTrainedTokenizerFast

    trained = ByteLevelBPETokenizer()
    special = ["<pad>", "<s>", "</s>"]
    trained.train_from_iterator(TEXTS, size, 1, show_progress=False, special_tokens=special)
    core = Tokenizer.from_str(trained.to_str())
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """The data and three models. `c` has another tokenizer than `a` and `b`, and less context."""
    home = tmp_path_factory.mktemp("eval-ppl")
    write_jsonl(home / "data.jsonl", RECORDS)
    ours, theirs = small_tokenizer(330), small_tokenizer(280)
    specs = {"a": (ours, 256), "b": (ours, 256), "c": (theirs, 128)}
    for seed, (name, (tokenizer, context)) in enumerate(specs.items()):
        model = models.tiny("llama", seed, vocab_size=330, max_position_embeddings=context)
        model.save_pretrained(home / name)
        tokenizer.save_pretrained(home / name)
    return home


@pytest.fixture(scope="module")
def losses(home):
    return {name: plain_losses(home / name) for name in "abc"}


@pytest.fixture(scope="module")
def evaluate(home):
    """Runs eval-ppl once for each set of arguments, and returns its folder."""
    folders = {}

    def run(model, *arguments):
        if (key := (model, *arguments)) not in folders:
            folder = home / f"run{len(folders)}"
            given = any("data=" in a or "data.sets" in a for a in arguments)
            data = [] if given else [f"+data={home / 'data.jsonl'}"]
            outcome = seqtool(
                "eval-ppl", f"model={home / model}", f"output.dir={folder}", *data, *arguments
            )
            assert outcome.code == 0, outcome.stderr
            folders[key] = folder
        return folders[key]

    return run


def compared(*folders):
    outcome = seqtool("compare", "--json", *folders)
    assert outcome.code == 0, outcome.stderr
    return json.loads(outcome.stdout)["comparisons"]


def refused(*arguments):
    outcome = seqtool(*arguments)
    assert (outcome.code, outcome.stdout) == (2, "")
    return outcome.stderr


GROUPED = "data.group_by=kind"


def test_results_equal_plain_forward_passes(evaluate, tiny_model):
    folder, expected = evaluate(tiny_model, GROUPED), plain_losses(tiny_model)
    overall, data = results(folder)["overall"], results(folder)["datasets"]["data"]
    assert overall["loss"] == pytest.approx(mean(expected), rel=1e-6)
    nll = sum(map(sum, expected))
    assert overall["bits_per_byte"] == pytest.approx(nll / math.log(2) / sum(SIZES), rel=1e-6)
    assert overall.items() <= data.items()
    assert data["groups"]["code"]["loss"] == pytest.approx(mean(expected[1::2]), rel=1e-6)
    assert data["positions"][0]["loss"] == pytest.approx(mean(own[:1] for own in expected))
    assert data["tokens_per_second"] / data["samples_per_second"] == pytest.approx(
        data["tokens"] / 7
    )
    lines = read_jsonl(folder / "documents.jsonl")
    assert [line["nll"] for line in lines] == pytest.approx(list(map(sum, expected)), rel=1e-5)
    assert (lines[1]["id"], lines[1]["group"]) == ("r1", "code")
    assert f"{overall['loss']:.4f}" in (folder / "report.html").read_text()


def test_a_rerun_prints_the_stored_result_and_can_log_it(evaluate, home):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    folder = evaluate("a", GROUPED)
    before = results(folder)
    command = ["eval-ppl", f"+data={home}/data.jsonl", f"model={home}/a", f"output.dir={folder}"]
    outcome = seqtool(*command, GROUPED, "logger=tensorboard", "logger.step=40")
    assert f"{before['overall']['loss']:.4f}" in outcome.stdout
    assert results(folder) == before
    (point,) = EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("valid/data/loss")
    assert (point.step, point.value) == (40, pytest.approx(before["overall"]["loss"]))
    assert "interval.tokens" in refused(*command, GROUPED, "interval.tokens=true")


def test_several_data_sets_in_any_order(evaluate, home, losses):
    write_jsonl(home / "few.jsonl", [*RECORDS[:2], {"text": 5}, {"text": ""}])
    sets = [f"+data.sets.all={home}/data.jsonl", f"+data.sets.few={home}/few.jsonl"]
    first = evaluate("a", "data.on_error=skip", *sets)
    found, a, b = results(first), losses["a"], losses["b"]
    assert found["overall"]["loss"] == pytest.approx(mean(a + a[:2]), rel=1e-6)
    assert found["macro"]["loss"] == pytest.approx((mean(a) + mean(a[:2])) / 2, rel=1e-6)
    assert (found["overall"]["skipped"], found["overall"]["without_targets"]) == (1, 1)
    (comparison,) = compared(first, evaluate("b", "data.on_error=skip", *reversed(sets)))
    few = comparison["datasets"]["few"]
    assert few["loss_difference"] == pytest.approx(mean(b[:2]) - mean(a[:2]), abs=1e-5)
    assert "other data sets" in refused("compare", first, evaluate("a", GROUPED))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["data.group_by=kinds"], "Did you mean 'kind'?"), ([GROUPED, "protocol=hf_guide"], "joins")],
)
def test_groups_that_cannot_be_made_are_refused_at_once(home, tmp_path, arguments, message):
    common = [f"+data={home}/data.jsonl", f"model={home}/a", f"output.dir={tmp_path}"]
    assert message in refused("eval-ppl", *common, *arguments)


def test_compare_pairs_the_documents(evaluate, losses):
    runs, a, b = [evaluate(model, GROUPED) for model in "ab"], losses["a"], losses["b"]
    comparison, same = compared(*runs, runs[0])
    change = mean(b) - mean(a)
    assert comparison["loss_difference"] == pytest.approx(change, abs=1e-5)
    changes, sizes = [sum(y) - sum(x) for x, y in zip(a, b, strict=True)], list(map(len, a))
    freedom = sum(sizes) ** 2 / sum(size**2 for size in sizes) - 1
    margin = jackknife_margin(changes, sizes, t_quantile(freedom))
    assert comparison["loss_difference_ci"] == pytest.approx(
        [change - margin, change + margin], abs=1e-5
    )
    code = comparison["datasets"]["data"]["groups"]["code"]
    assert code["loss_difference"] == pytest.approx(mean(b[1::2]) - mean(a[1::2]), abs=1e-5)
    moved = sorted(range(7), key=lambda n: -abs(changes[n]))[:5]
    assert [mover["id"] for mover in comparison["moved_most"]] == [f"r{n}" for n in moved]
    assert (same["loss_difference_ci"], same["moved_most"]) == ([0, 0], [])
    assert f"{comparison['loss_difference']:+.4f}" in seqtool("compare", *runs).stdout


def test_a_reference_gives_what_compare_gives(evaluate, home):
    (comparison,) = compared(evaluate("a", GROUPED), evaluate("b", GROUPED))
    folder = evaluate("b", f"reference={home / 'a'}")
    reference = results(folder)["overall"]["reference"]
    for key in ("loss_difference", "loss_difference_ci"):
        assert reference[key] == pytest.approx(comparison[key], abs=1e-5)
    page = (folder / "report.html").read_text()
    assert f"{reference['kl']:.4f}" in page and "reference&#39;s precision fp32" in page


def test_other_tokenizers_are_compared_by_bits_per_byte(evaluate, losses):
    (comparison,) = compared(evaluate("a", GROUPED), evaluate("c"))
    assert (comparison["metric"], comparison["loss_difference"]) == ("bits_per_byte", None)
    pairs = zip(losses["a"], losses["c"], strict=True)
    changes = [(sum(y) - sum(x)) / math.log(2) for x, y in pairs]
    change, freedom = sum(changes) / sum(SIZES), sum(SIZES) ** 2 / sum(n**2 for n in SIZES) - 1
    margin = jackknife_margin(changes, SIZES, t_quantile(freedom))
    ends = [change - margin, change + margin]
    assert comparison["bits_per_byte_difference_ci"] == pytest.approx(ends, abs=1e-5)


def test_only_settings_that_touched_a_record_are_named(evaluate):
    other = evaluate("a", "data.truncate=right", "score.temperature=2")
    (comparison,) = compared(evaluate("a", GROUPED), other)
    assert comparison["settings_that_differ"] == ["score.temperature: 1.0 and 2.0"]


def test_one_long_document_is_paired_by_window(evaluate, home):
    (home / "long.txt").write_text(" ".join(TEXTS * 3))
    data = f"+data={home}/long.txt"
    runs = [evaluate(model, data, "protocol.window=32") for model in "abc"]
    same_tokens, other_tokens = compared(*runs)
    windows = results(runs[0])["overall"]["sequences"]
    assert (same_tokens["interval"]["unit"], same_tokens["interval"]["units"]) == (
        "window",
        windows,
    )
    lower, upper = same_tokens["loss_difference_ci"]
    assert lower < same_tokens["loss_difference"] < upper
    assert other_tokens["bits_per_byte_difference_ci"] is None
    assert "protocol.window: 256 and 128" in refused(
        "compare", evaluate("a", data), evaluate("c", data)
    )


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.limit=3", "data.limit: None and 3"),
        ("protocol.window=64", "protocol.window: 256 and 64"),
        ("data.append_eos=true", "data.append_eos: False and True"),
    ],
)
def test_a_refusal_says_what_differs(evaluate, setting, message):
    assert message in refused("compare", evaluate("a", GROUPED), evaluate("a", setting))


def test_half_chunks_of_other_tokenizers_are_refused(evaluate):
    runs = [evaluate(model, "protocol=llama_cpp", "protocol.window=32") for model in "ac"]
    assert "other text" in refused("compare", *runs)


def test_other_targets_in_the_same_data_are_refused(evaluate, home):
    data = f"+data={write_jsonl(home / 'ids.jsonl', [{'input_ids': [5, 6, 7, 8, 9]}])}"
    message = refused("compare", evaluate("a", data), evaluate("a", data, "data.mask_left=7"))
    assert "record 0 of ids has other targets" in message and "data.mask_left" in message


@pytest.mark.parametrize(("cut", "message"), [(-9, "line 7 is damaged"), (0, "does not add up")])
def test_a_damaged_run_is_refused(evaluate, tmp_path, cut, message):
    run = evaluate("a", GROUPED)
    lines = shutil.copytree(run, tmp_path / "copy") / "documents.jsonl"
    lines.write_bytes(lines.read_bytes()[:cut])
    assert message in refused("compare", run, lines.parent)


def test_bad_usage_of_compare(tmp_path):
    assert "not allowed with" in refused("compare", tmp_path, "--json", "--markdown")
    assert "no results.json" in refused("compare", tmp_path)
    assert "not a folder" in refused("compare", tmp_path / "missing")
    assert "--jsno" in refused("compare", tmp_path, "--jsno")


def test_a_sweep_is_read_in_job_order_without_torch(evaluate, tmp_path):
    for job, model in (("2", "a"), ("10", "b")):
        shutil.copytree(evaluate(model, GROUPED), tmp_path / job)
    (tmp_path / "3").mkdir()
    command = [sys.executable, "-X", "importtime", "-m", "seqtool", "compare", tmp_path, "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    (comparison,) = json.loads(done.stdout)["comparisons"]
    assert comparison["baseline"] == str(tmp_path / "2")
    assert "3 has no results" in done.stderr
    assert " torch\n" not in done.stderr

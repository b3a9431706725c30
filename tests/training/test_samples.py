"""`train.samples`, against transformers' own greedy decoding."""

import json
import shutil

import torch
from peft import PeftModel
from transformers import GenerationMixin

from seqtool.report.pages.render import write_page
from seqtool.report.samples import sample_views
from seqtool.report.views import Report
from tests import vision_models
from tests.cli import write_jsonl
from tests.report.media import printed
from tests.report.pages.browser import MARKUP, in_chromium
from tests.scale.launch import all_succeed
from tests.training import plain
from tests.training.plain import assert_same_run, metrics, record, train

RUN = ["train.lr=0.01", "train.steps=3"]
TEMPLATE = (
    "{% for m in messages %}{{ 'w3' if m.role == 'user' else 'w4' }} {{ m.content }} </s> "
    "{% endfor %}{{ 'w4' if add_generation_prompt }}"
)


def ids_of(text):
    return [{"<s>": 1, "</s>": 2, "<pad>": 0}.get(word) or int(word[1:]) for word in text.split()]


@torch.no_grad()
def greedy(model, prompt, room=64):
    """The reply as train.json has it, by one whole forward pass for each token."""
    ids = ids_of(prompt)
    reply = []
    while len(reply) < room:
        token = int(model(input_ids=torch.tensor([ids + reply])).logits[0, -1].argmax())
        if token == plain.EOS:
            break
        reply.append(token)
    words = [["<pad>", "<s>"][token] if token < 2 else f"w{token}" for token in reply]
    text = "".join(f" {word}" for word in words)
    return {"text": text, "tokens": len(reply), "stopped": len(reply) < room}


def samples_of(run):
    return record(run)["result"]["samples"]


def test_replies_are_greedy_for_every_shape_of_record(llama, pairs, tmp_path):
    model = shutil.copytree(llama, tmp_path / "model")
    (model / "chat_template.jinja").write_text(TEMPLATE)
    settings = {"do_sample": True, "num_beams": 2, "repetition_penalty": 5.0, "min_new_tokens": 9}
    settings |= {"eos_token_id": 2, "no_repeat_ngram_size": 1, "suppress_tokens": [5, 6, 7]}
    (model / "generation_config.json").write_text(json.dumps(settings))
    turns = [("user", "w8"), ("assistant", "w9"), ("user", "w10 w11"), ("assistant", "w12")]
    rows = {
        "chat": [{"messages": [{"role": role, "content": text} for role, text in turns]}],
        "completion": [{"prompt": "w20 w21", "completion": f" w{n}"} for n in (22, 23)],
        "pair": plain.pairs(2),
        "text": [{"text": "w30 w31 w32 w33 w34"}],
    }
    valid = [f"train.valid.{k}={write_jsonl(tmp_path / f'{k}.jsonl', rows[k])}" for k in rows]
    run = tmp_path / "run"
    shown = train(model, pairs, run, "train.lr=0.01", "train.steps=12", "train.samples=6", *valid)

    samples = samples_of(run)
    assert [sample["prompt"] for sample in samples] == [
        "w3 w8 </s> w4 w9 </s> w3 w10 w11 </s> w4",
        "w20 w21",
        rows["pair"][0]["prompt"],
        "<s> w30 w31",
        rows["pair"][1]["prompt"],
    ]
    assert samples[0]["last_message"] == "w10 w11" and "has only 5 prompts" in shown.stderr
    for when, folder in (("before", model), ("after", run / "model")):
        loaded = plain.load(folder)
        assert [s[when] for s in samples] == [greedy(loaded, s["prompt"]) for s in samples]
    stopped = [sum(sample[when]["stopped"] for sample in samples) for when in ("after", "before")]
    assert stopped[0] > stopped[1]
    assert "stopped by themselves: {} of 5, and {} before".format(*stopped) in shown.stdout
    assert record(run / "model", "generation_config.json")["repetition_penalty"] == 5


def test_samples_change_no_loss_and_survive_a_resume(
    dropping, pairs, held, tmp_path, sigterm_in_step
):
    more = [*RUN, f"train.valid.held={held}", "train.lora.rank=2", "train.lora.dropout=0.3"]
    more += ["train.activation_checkpointing=true"]
    train(dropping, pairs, tmp_path / "without", *more)
    sigterm_in_step(2)
    more.append("train.samples=3")
    train(dropping, pairs, tmp_path / "with", *more, code=143)
    train(dropping, pairs, tmp_path / "with", *more)
    assert_same_run(tmp_path / "with", tmp_path / "without")
    samples = samples_of(tmp_path / "with")
    assert any(sample["before"] != sample["after"] for sample in samples)
    tuned = PeftModel.from_pretrained(plain.load(dropping), tmp_path / "with/model")
    for when, model in (("before", plain.load(dropping)), ("after", tuned)):
        assert [s[when] for s in samples] == [greedy(model, s["prompt"]) for s in samples]

    # A finished run answers the prompts without training again, and then repeats its answers.
    added = train(dropping, pairs, tmp_path / "without", *more)
    assert "had finished" in added.stderr and samples_of(tmp_path / "without") == samples
    repeated = train(dropping, pairs, tmp_path / "without", *more)
    assert "Answering" not in repeated.stderr and repeated.stdout == added.stdout


def test_ranks_give_the_same_replies_and_losses(llama, pairs, held, tmp_path):
    def command(name, *more):
        more = [*RUN, f"train.valid.held={held}", *more]
        return plain.arguments(llama, pairs, tmp_path / name, *more)

    kinds = ["data", "fsdp", "sp2"]
    commands = [command(kind, f"parallel={kind}", "train.samples=1") for kind in kinds]
    all_succeed(2, [*commands, command("without", "parallel=fsdp")])
    assert_same_run(tmp_path / "fsdp", tmp_path / "without")
    for kind in kinds:
        (sample,) = samples_of(tmp_path / kind)
        assert sample["before"] == greedy(plain.load(llama), sample["prompt"])
        assert sample["after"] == greedy(plain.load(tmp_path / kind / "model"), sample["prompt"])


def test_a_prompt_has_its_image(tmp_path):
    model = vision_models.save_tiny_qwen2_vl(tmp_path / "model")
    turns = [{"role": "user", "content": "<image>What?"}, {"role": "assistant", "content": "Snow."}]
    rows = []
    for width in (56, 57):
        vision_models.noise(width, 56).save(tmp_path / f"{width}.png")
        rows.append({"messages": turns, "images": [f"{width}.png"]})
    chats = write_jsonl(tmp_path / "chats.jsonl", rows)
    more = ["train.steps=1", f"train.valid.own={chats}"]
    train(model, chats, tmp_path / "with", *more, "train.samples=2")
    train(model, chats, tmp_path / "without", *more)
    first, second = samples_of(tmp_path / "with")
    assert first["prompt"] == second["prompt"] and first["before"] != second["before"]
    assert metrics(tmp_path / "with") == metrics(tmp_path / "without")


def test_a_reply_ends_with_the_models_context(pairs, tmp_path):
    model = plain.save_model(tmp_path / "model", "gpt2", max_position_embeddings=48)
    text = write_jsonl(tmp_path / "text.jsonl", [{"text": "w5 w6 " * 60}])
    train(model, pairs, tmp_path / "run", f"train.valid.text={text}", "train.samples=1")
    (sample,) = samples_of(tmp_path / "run")
    assert len(sample["prompt"].split()) + sample["before"]["tokens"] == 48


def test_a_model_that_cannot_generate_is_still_trained(llama, pairs, held, tmp_path, monkeypatch):
    def failing(*arguments, **options):
        raise NotImplementedError("no cache")

    assert "train.valid.dev=" in train(llama, pairs, tmp_path, "train.samples=1", code=2).stderr
    monkeypatch.setattr(GenerationMixin, "generate", failing)
    said = train(llama, pairs, tmp_path, "train.samples=1", f"train.valid.held={held}").stderr
    assert said.count("no cache") == 1 and "samples" not in record(tmp_path)["result"]


def test_a_models_text_stays_text(tmp_path):
    reply = {"text": f"{MARKUP}\x1b[2J\n" + "x" * 9000, "tokens": 64, "stopped": False}
    sample = {"dataset": MARKUP, "index": 0, "prompt": MARKUP, "before": reply, "after": reply}
    views = sample_views([sample])
    shown = printed(views)
    assert (
        "\x1b" not in shown and "[/red]" in shown and "had not stopped" in " ".join(shown.split())
    )
    assert max(map(len, shown.splitlines())) <= 80 and len(shown.splitlines()) < 20
    write_page(tmp_path / "r.html", Report("train", "", ("", "", ""), views))
    page = in_chromium(tmp_path / "r.html")
    assert page.faults == [] and not {"script", "img"} & {tag for tag, _ in page.tags}
    assert page.text.count(MARKUP) >= 3

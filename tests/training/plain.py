"""Tiny models and data, and the plain PyTorch loop that training must equal."""

import json
import random
from importlib import import_module

import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from seqtool.prepare.job import Job
from seqtool.report.console import messages_on_stderr
from seqtool.runtime.world import World
from tests import models
from tests.cli import config_of, outcome_of, read_jsonl

EOS = 2
SGD = ["train.optimizer=sgd", "train.lr=0.05", "train.schedule=constant", "train.shuffle=false"]
# Past 12 positions its RoPE changes for the whole batch, so a longer example must run alone.
LONGROPE = {
    "original_max_position_embeddings": 12,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 100.0,
        "short_factor": [1.0] * 4,
        "long_factor": [3.0] * 4,
        "original_max_position_embeddings": 12,
    },
}
# In bf16 its routers stay in fp32, so that a layer has two dtypes.
ERNIE = {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 16}


def save_model(folder, model_type="llama", **settings):
    """With a tokenizer in which the word `w7` is token 7."""
    from tokenizers import Tokenizer, pre_tokenizers
    from tokenizers.models import WordLevel
    from transformers import PreTrainedTokenizerFast

    words = ["<pad>", "<s>", "</s>", *(f"w{number}" for number in range(3, 97))]
    core = Tokenizer(WordLevel({word: number for number, word in enumerate(words)}, "<pad>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    ).save_pretrained(folder)
    models.tiny(model_type, **settings).save_pretrained(folder)
    return folder


def pairs(count=7):
    """Of very uneven lengths. Every other prompt starts alike."""
    rng = random.Random(0)

    def words(least, most):
        return "".join(f" w{rng.randrange(3, 97)}" for _ in range(rng.randint(least, most)))

    return [
        {
            "prompt": ("w5 w6 w7" if row % 2 else "w8") + words(1, 8),
            "chosen": words(1, 30 if row % 3 == 0 else 3),
            "rejected": words(1, 9),
        }
        for row in range(count)
    ]


def side_log_probs(model, pair, side):
    prompt, reply = ([int(word[1:]) for word in pair[key].split()] for key in ("prompt", side))
    ids = torch.tensor([*prompt, *reply, EOS])
    logits = model(input_ids=ids[None, :-1], use_cache=False).logits[0]
    return logits.log_softmax(-1).gather(1, ids[1:, None])[len(prompt) - 1 :, 0]


def sft_loss(model, reference, batch):
    return -torch.cat([side_log_probs(model, pair, "chosen") for pair in batch]).mean()


def dpo_loss(model, reference, batch):
    def gain(pair, side):
        with torch.no_grad():
            before = side_log_probs(reference, pair, side).double().sum()
        return side_log_probs(model, pair, side).double().sum() - before

    margins = torch.stack([gain(pair, "chosen") - gain(pair, "rejected") for pair in batch])
    return -F.logsigmoid(0.1 * margins).mean()


def load(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder).eval()


def plain_loop(model, reference, objective, batches, optimizer=None, lrs=None):
    """Each step's loss and gradient norm. `model` is trained in place."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = optimizer or torch.optim.SGD(weights)
    steps = []
    for batch, lr in zip(batches, lrs or [0.05] * len(batches), strict=True):
        loss = {"sft": sft_loss, "dpo": dpo_loss}[objective](model, reference, batch)
        optimizer.zero_grad()
        loss.backward()
        steps.append((loss.item(), torch.nn.utils.clip_grad_norm_(weights, 1.0).item()))
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.step()
    return steps


def four_batches():
    """What `train.batch_size=3 train.steps=4` makes of `pairs()`. The third has one pair."""
    data = pairs()
    return [data[:3], data[3:6], data[6:], data[:3]]


FOUR_STEPS = [*SGD, "train.batch_size=3", "train.steps=4"]


def assert_equals_plain(run, start, objective, model=None, reference=None):
    """`run` is the folder of FOUR_STEPS from the model folder `start`."""
    model = model or load(start)
    before = {name: weight.clone() for name, weight in model.named_parameters()}
    expected = plain_loop(model, load(reference or start), objective, four_batches())
    found = [(line["loss"], line["grad_norm"]) for line in metrics(run)]
    found, expected = torch.tensor(found).T, torch.tensor(expected).T
    torch.testing.assert_close(found[0], expected[0], atol=1e-5, rtol=0)
    torch.testing.assert_close(found[1], expected[1], atol=0, rtol=1e-5)
    if (run / "model" / "adapter_config.json").exists():
        from peft import PeftModel

        trained = PeftModel.from_pretrained(load(start), run / "model")
    else:
        trained = load(run / "model")
    after = dict(model.named_parameters())
    torch.testing.assert_close(dict(trained.named_parameters()), after, atol=1e-5, rtol=0)
    assert max((after[name] - before[name]).abs().max() for name in after) > 1e-3


def with_lora(start):
    """The adapter that `train.lora.rank=2` starts from."""
    from peft import LoraConfig, get_peft_model

    model = load(start)
    torch.manual_seed(0)
    settings = LoraConfig(task_type="CAUSAL_LM", r=2, lora_alpha=4, target_modules="all-linear")
    return get_peft_model(model, settings)


def arguments(model, data, folder, *more):
    return ["train", f"model={model}", f"+data={data}", f"output.dir={folder}", *more]


def train(model, data, folder, *more, code=0):
    return command("train", model, data, folder, *more, code=code)


def parsed(name, model, data, *more):
    """The settings as the command line parses them."""
    return config_of(f"model={model}", f"data={data}", *more)


def outcome(name, config, folder):
    """Call a command's `run` itself. `config` is a function, as parsing it may fail."""
    run = import_module(f"seqtool.commands.{name}").run
    with messages_on_stderr():
        return outcome_of(lambda: run(config(), Job(World(), folder)))


def command(name, model, data, folder, *more, code=0):
    found = outcome(name, lambda: parsed(name, model, data, *more), folder)
    assert found.code == code, found.stderr
    return found


def metrics(folder):
    """Without the timings, which never repeat."""
    lines = read_jsonl(folder / "metrics.jsonl")
    return [{key: value for key, value in line.items() if key != "seconds"} for line in lines]


def assert_same_run(folder, other):
    assert metrics(folder) == metrics(other)
    weights = [load_file(next((each / "model").glob("*.safetensors"))) for each in (folder, other)]
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def record(folder, name="train.json"):
    return json.loads((folder / name).read_text())

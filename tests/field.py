"""Small inputs and tiny models that each show one kind of fault, for the tests of right defaults.

`INPUTS` is the folder of data files and templates. `models()` builds the model folders once in a
process, and gives the folder that holds them. A test that changes a model copies it first.
"""

import json
import tempfile
import warnings
from functools import cache
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Regex, Tokenizer, decoders, pre_tokenizers, trainers
from tokenizers.models import BPE
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
)

INPUTS = Path(__file__).parent / "inputs"
DOCS = INPUTS / "docs.jsonl"

_SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|say|>", "<|plan|>", "<|planned|>"]
_LORA = {"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj", "down_proj"]}
_SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.15,
    "bos_token_id": 0,
    "eos_token_id": 0,
}


def models():
    return Path(_built().name)


@cache
def _built():
    """The cache holds the temporary folder, which is removed when the process ends."""
    holder = tempfile.TemporaryDirectory()
    with torch.random.fork_rng(), torch.enable_grad(), warnings.catch_warnings(action="ignore"):
        splitter = _train_tokenizer()
        _write_plain_models(Path(holder.name), splitter)
        _write_adapters(Path(holder.name), splitter)
        _write_odd_tokenizers(Path(holder.name), splitter)
    return holder


def _texts():
    return [json.loads(line)["text"] for line in DOCS.read_text().splitlines()]


def _train_tokenizer():
    splitter = Tokenizer(BPE())
    splitter.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    splitter.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=_SPECIAL,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    splitter.train_from_iterator(_texts(), trainer)
    return splitter


def _llama(vocab_size=400, **settings):
    torch.manual_seed(0)
    return LlamaForCausalLM(LlamaConfig(vocab_size=vocab_size, **_SHAPE, **settings)).eval()


def _save(model, splitter, folder, **options):
    model.save_pretrained(folder, **options)
    ends = {"bos_token": _SPECIAL[0], "eos_token": _SPECIAL[0]}
    PreTrainedTokenizerFast(tokenizer_object=splitter, **ends).save_pretrained(folder)


def _edit(file, without=None, **keys):
    content = json.loads(file.read_text())
    content.pop(without, None)
    file.write_text(json.dumps(content | keys))


def _fit(model, splitter):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, 1e-2)
    for text in _texts() * 10:
        ids = torch.tensor([[0, *splitter.encode(text).ids]])
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def _write_plain_models(root, splitter):
    _save(_llama(), splitter, root / "base")
    _save(_llama(448), splitter, root / "padded-teacher")

    rope = {"rope_type": "default", "rope_theta": 500000.0}
    folder = root / "v4-config"
    _save(_fit(_llama(rope_parameters=rope), splitter), splitter, folder)
    _edit(folder / "config.json", "rope_parameters", rope_theta=500000.0, rope_scaling=None)
    _edit(folder / "tokenizer_config.json", "backend", tokenizer_class="PreTrainedTokenizerFast")

    gemma = AutoConfig.for_model(
        "gemma4_text",
        **_SHAPE,
        vocab_size=400,
        num_key_value_heads=2,
        head_dim=8,
        global_head_dim=16,
        layer_types=["sliding_attention", "full_attention"],
        hidden_size_per_layer_input=0,
    )
    torch.manual_seed(0)
    _save(AutoModelForCausalLM.from_config(gemma), splitter, root / "gemma4")


def _write_adapters(root, splitter):
    def trained(**settings):
        base = AutoModelForCausalLM.from_pretrained(root / "base")
        return _fit(get_peft_model(base, LoraConfig(**_LORA, **settings)), splitter)

    _llama()  # The first adapter is drawn from the generator as building the base leaves it.
    tuned = trained()
    _save(_llama(), splitter, root / "adapter-in-subfolder")
    tuned.save_pretrained(root / "adapter-in-subfolder/lora_adapter")
    both = root / "merged-and-adapter"
    tuned.save_pretrained(both)
    _save(tuned.merge_and_unload(), splitter, both, max_shard_size="100KB")
    (both / "adapter_config.json").write_text(json.dumps(_LORA | {"peft_type": "LORA"}))

    trained(init_lora_weights="pissa_niter_16").save_pretrained(root / "pissa-fast")
    trained(lora_bias=True).save_pretrained(root / "lora-bias")


def _write_odd_tokenizers(root, splitter):
    digits = Tokenizer.from_str(splitter.to_str())
    rules = [pre_tokenizers.Split(Regex(r"\p{N}"), "isolated"), splitter.pre_tokenizer]
    digits.pre_tokenizer = pre_tokenizers.Sequence(rules)
    folder = root / "own-pretokenizer"
    _save(_fit(_llama(), digits), splitter, folder)
    digits.save(str(folder / "tokenizer.json"))
    _edit(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")

    _save(_llama(), splitter, root / "bos-flag")
    flagged = {"tokenizer_class": "LlamaTokenizerFast", "add_bos_token": True}
    _edit(root / "bos-flag/tokenizer_config.json", "backend", **flagged)

    _save(_llama(), splitter, root / "start-outside")
    larger = PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(splitter.to_str()))
    larger.add_tokens([f"<spare{number}>" for number in range(400 - len(larger))])
    larger.add_special_tokens({"eos_token": "<|stop|>"})
    larger.save_pretrained(root / "start-outside")

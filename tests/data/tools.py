"""Real tokenizers in several styles, and short ways to encode and to read the result."""

import copy
from functools import cache
from importlib.resources import files

import yaml
from tokenizers import Tokenizer, decoders, normalizers, processors, trainers
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast

from seqtool.config import Columns, DataConfig, ProtocolConfig
from seqtool.data.tokenize.encoder import Encoder
from seqtool.types import Row, TokenizerInfo
from tests import models
from tests.chat_templates import reply, user

START = "<|endoftext|>"
HISTORY = [user("Hi"), reply("Hello"), user("Sky?")]
PROSE = (
    "The harbour was quiet that morning, and the boats lay still.  Nobody had seen the keeper "
    "since 1987; his lamp, though, burned on.\n\nA café opened, the rain came, and we waited."
)


def gpt2():
    """Adds no BOS; BOS, EOS and the usual pad are one token."""
    return models.tokenizer(models.GPT2)


def chatml():
    return models.tokenizer(models.SMOL_INSTRUCT)


@cache
def llama_style(adds_eos=False):
    """Adds a BOS that differs from EOS, marks spaces with U+2581, and falls back to bytes."""
    spaces = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    learner = Tokenizer(BPE())
    learner.normalizer = normalizers.Sequence(spaces)
    reserved = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=reserved, show_progress=False)
    learner.train_from_iterator(PROSE.split(), trainer)
    learned = yaml.safe_load(learner.to_str())["model"]
    merges = [tuple(pair) for pair in learned["merges"]]
    backend = Tokenizer(BPE(learned["vocab"], merges, unk_token="<unk>", byte_fallback=True))
    backend.normalizer = learner.normalizer
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps)
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>" if adds_eos else "<s> $A", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", unk_token="<unk>"
    )


@cache
def _preset(name):
    return yaml.safe_load(files("seqtool.conf").joinpath("protocol", f"{name}.yaml").read_text())


def protocol(name="default", **changes):
    return ProtocolConfig(**{**_preset(name), **changes})


def encoder(tokenizer=gpt2, purpose="score", rule=None, context=1024, offsets=False, **data):
    also_read = data.pop("also_read", ())
    if tokenizer in (gpt2, chatml, llama_style):
        tokenizer = tokenizer()
    data["columns"] = Columns(**data.get("columns", {}))
    vocabulary = TokenizerInfo(tokenizer, 100 if tokenizer is None else len(tokenizer), context)
    settings = vocabulary, DataConfig(**data), rule or protocol(), purpose, offsets
    return Encoder(*settings, also_read=also_read)


def rows(records):
    return [Row(i, f"data.jsonl, line {i + 1}", copy.deepcopy(r)) for i, r in enumerate(records)]


def encode(record, *arguments, **settings):
    (result,) = encoder(*arguments, **settings).encode(rows([record]))
    return result


def windows(part):
    """Each example as (its tokens, its targets)."""
    return [(e.tokens.tolist(), e.tokens[e.targets].tolist()) for e in part.examples]


def spelled(result, tokenizer=gpt2):
    """Each part's one example as (its context, its targets), decoded."""
    assert result.error is None, result.error
    decode = tokenizer().decode
    examples = [example for part in result.parts for (example,) in [part.examples]]
    return [(decode(e.tokens[~e.targets]), decode(e.tokens[e.targets])) for e in examples]

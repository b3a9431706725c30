"""The help texts. They read conf/ directly, so that they import nothing slow."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable
from importlib.resources import files
from importlib.resources.abc import Traversable

from seqtool.config import Config
from seqtool.config.fields import all_settings

COMMANDS = {
    "collate-check": "Are my batches and loss masks right? Loads no weights.",
    "eval-ppl": "How good is this model on this data, and how sure is that?",
    "eval-tasks": "How accurate is it on these benchmarks, and how sure is that?",
    "score-logprobs": "What log-probability does it give each token?",
    "compare": "Is one run really better than another?",
    "train": "Fine-tune with SFT, DPO, SimPO, GRPO or distillation.",
    "export": "Write a checkpoint or adapter as a folder that transformers loads.",
}
_EXAMPLES = """\
seqtool eval-ppl +data=sample
seqtool eval-ppl +data=wiki.test.raw model=gpt2 protocol.window=1024 protocol.stride=512
seqtool eval-ppl -m +data=sample model=gpt2,smollm2-135m output.dir=sweep
seqtool eval-tasks task=sample-quiz
seqtool eval-tasks 'task=[arc_easy,piqa,hellaswag]' model=gpt2 task.shots=5
seqtool eval-tasks +data=quiz.csv task.prompt=question task.choices=options task.answer=answer
seqtool score-logprobs 'data.text=The capital of France is Paris.'
seqtool score-logprobs +data=pairs.jsonl model=./checkpoint output.dir=scored
seqtool score-logprobs +data=sample score.top_k=5 score.entropy=true score.offsets=true
seqtool collate-check +data=sample-chat model=smollm2-135m-instruct collator=training
seqtool compare sweep
seqtool train +data=sample-pairs objective=dpo
seqtool export model=run/checkpoints/step-000500 output.dir=release
seqtool export model=lora/model export.merge=true export.dtype=bf16 output.dir=release
torchrun --nproc-per-node 8 -m seqtool eval-ppl +data=books.jsonl parallel=sp4"""
_DIRECT = {
    "model": ["or a Hub id, folder, checkpoint or GGUF file"],
    "reference": ["a second model, named as model is"],
    "task": ["or a list of these, or a YAML file"],
    "data": ["or a file, folder, glob, hf:<id> or - for standard input"],
}
_FLAGS = """\
Flags:
  -m, --multirun      sweep over comma lists; hydra/launcher=slurm submits the jobs
  --cfg job           print the config, and run nothing; --resolve fills in ${...}
  --config-name FILE  take settings from a YAML file; the command line wins over it
  --config-path DIR   a folder with your config.yaml, options and experiments
  --config-dir DIR    the same, searched after --config-path
  -sc install=SHELL   print the script for Tab completion in bash, zsh or fish"""


def overview() -> str:
    commands = "\n".join(f"  {name:<16}{purpose}" for name, purpose in COMMANDS.items())
    parts = ["Usage: seqtool COMMAND [key=value ...]", f"Commands:\n{commands}"]
    parts += [_examples(""), _groups(vars(Config())), _FLAGS]
    parts.append("`seqtool COMMAND --help` lists a command's keys.")
    return "\n\n".join(parts)


def command_help(command: str) -> str:
    sections: dict[str, dict[str, None]] = {}
    for key, _, declared in all_settings(Config()):
        if command in map(str, declared["used_by"]):
            section, name, *deeper = key.split(".") if "." in key else ("(none)", key)
            sections.setdefault(section, {})[f"{name}.*" if deeper else name] = None
    keys = "\n".join(["Keys (section.key=value):", *(_row(*each) for each in sections.items())])
    usage = f"Usage: seqtool {command} [key=value ...]"
    groups = _groups(sections)
    return "\n\n".join([usage, COMMANDS[command], _examples(f" {command} "), groups, keys, _FLAGS])


def _examples(containing: str) -> str:
    lines = [f"  {line}" for line in _EXAMPLES.splitlines() if containing in line]
    return "\n".join(["Examples:", *lines])


def _groups(sections: Iterable[str]) -> str:
    rows = ["Groups (group=option):"]
    for section in sections:
        if options := options_in(files("seqtool.conf") / section) + _DIRECT.get(section, []):
            rows.append(_row(section, options))
    return "\n".join(rows)


def options_in(group: Traversable) -> list[str]:
    names = [entry.name for entry in group.iterdir()] if group.is_dir() else []
    return sorted(name.removesuffix(".yaml") for name in names if name.endswith(".yaml"))


def _row(label: str, items: Iterable[str]) -> str:
    return textwrap.fill(
        ", ".join(items),
        88,
        initial_indent=f"  {label:<11}",
        subsequent_indent=" " * 13,
        break_on_hyphens=False,
    )

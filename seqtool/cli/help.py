"""The help texts read conf/ directly, so that they import nothing slow."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable
from importlib.resources import files
from importlib.resources.abc import Traversable

from seqtool.config import Config
from seqtool.config.descriptions import Description, descriptions

COMMANDS = {
    "collate-check": "Are my batches and loss masks right? Loads no weights.",
    "eval-ppl": "How good is this model on this data, and how sure is that?",
    "eval-tasks": "How accurate is it on these benchmarks, and how sure is that?",
    "score-logprobs": "What log-probability does it give each token?",
    "select": "Keep the records that their scores pick, such as the best 30%.",
    "compare": "Is one run really better than another?",
    "train": "Fine-tune with SFT, DPO, SimPO, GRPO or distillation.",
    "export": "Write a checkpoint or adapter as a folder for transformers.",
}
_WIDTH = 80
_MEANING_COLUMN = 26
_EXAMPLES = (
    "seqtool eval-ppl +data=sample",
    "seqtool eval-ppl +data=wiki.test.raw model=gpt2 protocol.window=1024 protocol.stride=512",
    "seqtool eval-ppl -m +data=sample model=gpt2,smollm2-135m output.dir=sweep",
    "seqtool eval-tasks task=sample-quiz",
    "seqtool eval-tasks 'task=[arc_easy,piqa,hellaswag]' model=gpt2 task.shots=5",
    "seqtool eval-tasks +data=quiz.csv task.prompt=question task.choices=options "
    "task.answer=answer",
    "seqtool score-logprobs 'data.text=The capital of France is Paris.'",
    "seqtool score-logprobs +data=pairs.jsonl model=./checkpoint output.dir=scored",
    "seqtool score-logprobs +data=sample score.top_k=5 score.entropy=true score.offsets=true",
    "seqtool select scored --by loss --lowest 30% --output best.jsonl",
    "seqtool collate-check +data=sample-chat model=smollm2-135m-instruct collator=training",
    "seqtool compare sweep",
    "seqtool train +data=sample-pairs objective=dpo",
    "seqtool export model=run/checkpoints/step-000500 output.dir=release",
    "seqtool export model=lora/model export.merge=true export.dtype=bf16 output.dir=release",
    "torchrun --nproc-per-node 8 -m seqtool eval-ppl +data=books.jsonl parallel=sp4",
)
# These groups take more than the names of their options.
_OTHER_VALUES = {
    "model": "or a Hub id, folder, checkpoint or GGUF file",
    "reference": "a second model, named as model is",
    "task": "or a list of these, or a YAML file",
    "data": "or a file, folder, glob, hf:<id> or - for standard input",
}
_FLAGS = """\
Flags:
  -m, --multirun      sweep over comma lists; hydra/launcher=slurm submits them
  --cfg job           only print the config; --resolve fills in ${...}
  --config-name FILE  take settings from a YAML file; the command line wins
  --config-path DIR   a folder with your config.yaml, options and experiments
  --config-dir DIR    the same, searched after --config-path
  -sc install=SHELL   print the script for Tab completion in bash, zsh or fish"""


def overview() -> str:
    """Return the text of `seqtool --help`."""
    commands = ["Commands:"]
    for name, purpose in COMMANDS.items():
        commands.append(f"  {name:<16}{purpose}")
    parts = [
        "Usage: seqtool COMMAND [key=value ...]",
        "\n".join(commands),
        _examples(_EXAMPLES),
        _groups(vars(Config())),
        _FLAGS,
        "`seqtool COMMAND --help` explains a command's keys.",
    ]
    return "\n\n".join(parts)


def command_help(command: str) -> str:
    """Return the text of `seqtool <command> --help`."""
    keys = [entry for entry in descriptions() if command in map(str, entry.used_by)]
    sections = dict.fromkeys(entry.key.partition(".")[0] for entry in keys)
    # The keys fill several screens, so what a newcomer needs first comes last and stays in view.
    parts = [
        f"Usage: seqtool {command} [key=value ...]",
        COMMANDS[command],
        "\n".join(["Keys (key=value):", *map(_key_row, keys)]),
        _groups(sections),
        _FLAGS,
        _examples([example for example in _EXAMPLES if f" {command} " in example]),
    ]
    return "\n\n".join(parts)


def options_in(group: Traversable) -> list[str]:
    """Return the names of the options in a group's folder."""
    if not group.is_dir():
        return []
    names = [entry.name for entry in group.iterdir()]
    return sorted(name.removesuffix(".yaml") for name in names if name.endswith(".yaml"))


def _key_row(entry: Description) -> str:
    """Return a key with its meaning and default beside it, or below it if the key is long."""
    text = entry.meaning
    if entry.default:
        text += f" [default: {entry.default}]"
    indent = " " * _MEANING_COLUMN
    wrapped = textwrap.fill(
        text.replace("`", ""),
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=indent,
        break_on_hyphens=False,
    )
    label = f"  {entry.key} "
    if len(label) > _MEANING_COLUMN:
        return f"  {entry.key}\n{wrapped}"
    return label + wrapped[len(label) :]


def _examples(examples: Iterable[str]) -> str:
    """List the examples. A long one goes on after a backslash, so that it can still be pasted."""
    lines = ["Examples:"]
    for example in examples:
        if len(f"  {example}") <= _WIDTH:
            lines.append(f"  {example}")
        else:
            pieces = textwrap.wrap(example, _WIDTH - len("     \\"), break_on_hyphens=False)
            lines.append("  " + " \\\n    ".join(pieces))
    return "\n".join(lines)


def _groups(sections: Iterable[str]) -> str:
    rows = ["Groups (group=option):"]
    for section in sections:
        values = options_in(files("seqtool.conf") / section)
        if section in _OTHER_VALUES:
            values.append(_OTHER_VALUES[section])
        if values:
            rows.append(_row(section, values))
    return "\n".join(rows)


def _row(label: str, items: Iterable[str]) -> str:
    return textwrap.fill(
        ", ".join(items),
        _WIDTH,
        initial_indent=f"  {label:<11}",
        subsequent_indent=" " * 13,
        break_on_hyphens=False,
    )

"""Store what a release writes and offers, for the tests that hold later code to it.

At the release's commit, run `python -m tests.released.make v2` with the next free name. The tests
find the new folder by themselves. Never make a folder again: later code is not that release.
"""

import json
import os
import shutil
import signal
import sys
from contextlib import chdir
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from seqtool.cli.main import main
from tests.cli import write_jsonl
from tests.released import surface
from tests.scale.launch import forked, signal_at_batch, succeeds

REPOSITORY = Path(__file__).parents[2]

_EVAL = "eval-ppl +data=texts.jsonl protocol.window=8 protocol.stride=4 data.group_by=source"
_TRAIN = "train model=model +data=pairs.jsonl train.batch_size=3"
# SGD does not magnify rounding, so these losses repeat on any kind of CPU.
_SGD = f"{_TRAIN} train.optimizer=sgd train.lr=0.1 train.steps=20"
_KEPT = (
    f"{_TRAIN} train.lr=0.01 train.schedule=constant train.steps=4 train.save_every=2 "
    "train.keep_checkpoints=all"
)
COMMANDS = {
    "sft": _SGD,
    "dpo": f"{_SGD} objective=dpo",
    "lora": f"{_TRAIN} train.lr=0.01 train.weight_decay=0.1 train.warmup_steps=1 train.steps=6 "
    "train.lora.rank=2 train.lora.modules=[v_proj] "
    "train.valid.dev=texts.jsonl train.valid_every=3",
    "eval": f"{_EVAL} model=model",
    "eval-tuned": f"{_EVAL} model=finished/lora/model",
    "score": "score-logprobs model=model reference=deep +data=mixed.jsonl "
    "score.top_k=2 score.entropy=true score.offsets=true",
    "reference": "score-logprobs model=model +data=pairs.jsonl "
    "data.append_eos=true data.truncate=right",
    "features": "score-logprobs model=deep +data=texts.jsonl data.limit=2 "
    "score.hidden_states=true score.layers=[0,1,2]",
    "check": "collate-check model=model +data=pairs.jsonl",
    "clean": "collate-check model=model +data=mixed.jsonl check.write_clean=true",
    "tasks": "eval-tasks model=model +data=quiz.jsonl task.prompt=q task.choices=c task.answer=a",
    "csv": "score-logprobs model=model +data=texts.jsonl output.table=csv output.keep=[source]",
    "parquet": "score-logprobs model=model +data=texts.jsonl output.table=parquet "
    "output.unit=token",
    "kept": f"{_KEPT} train.keep_resumable=1 train.keep_best=true train.valid.dev=texts.jsonl "
    "train.valid_every=2",
    "kept-lora": f"{_KEPT} train.lora.rank=2 train.lora.modules=[v_proj]",
    "eval-step": f"{_EVAL} model=finished/kept/checkpoints/step-000002",
    "eval-best": f"{_EVAL} model=finished/kept/best",
    "eval-lora-step": f"{_EVAL} model=finished/kept-lora/checkpoints/step-000002",
    "export": "export model=finished/kept-lora/checkpoints/step-000004 export.merge=true",
    "eval-export": f"{_EVAL} model=finished/export",
}
# Where there is a GPU, the default precision would be another, and a resume would be refused.
COMMANDS = {name: f"{command} device=cpu" for name, command in COMMANDS.items()}
FLAGS = [
    "--help",
    "-h",
    "--version",
    "help train",
    *(f"{name} --help" for name in ("collate-check", "eval-ppl", "score-logprobs", "compare")),
    "train -h",
    "train --multirun --config-dir . --config-name config --cfg all --resolve --package model",
    "train -m -cd . -cn config -c job -p model",
    "train --info searchpath",
    "train -i searchpath",
]


def signal_in_step(number):
    from seqtool.training.schedule import Schedule

    lr = Schedule.lr

    def signalling(self, step):
        if step == number:
            os.kill(os.getpid(), signal.SIGTERM)
        return lr(self, step)

    Schedule.lr = signalling


_IN_A_PASS = (1, partial(signal_at_batch, 1, signal.SIGTERM), "collator.max_tokens=16")
# Each has its command, its rank count, what stops it, and settings that a resume may change.
STOPS = {
    "eval": ("eval", *_IN_A_PASS),
    "score": ("score", *_IN_A_PASS),
    "tasks": ("tasks", *_IN_A_PASS),
    "dpo-reference": ("dpo", *_IN_A_PASS),
    "dpo": ("dpo", 1, partial(signal_in_step, 3)),
    "sft-fsdp": ("sft", 2, partial(signal_in_step, 3), "parallel=fsdp"),
    "lora": ("lora", 1, partial(signal_in_step, 3)),  # The stop comes in this step's validation.
}


def write_inputs():
    from tests.training.plain import pairs, save_model

    sizes = {"hidden_size": 8, "intermediate_size": 8, "tie_word_embeddings": True}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    save_model(Path("model"), num_hidden_layers=1, **sizes)
    save_model(Path("deep"), num_hidden_layers=3, seed=1, **sizes)  # Features need three layers.
    Path("model/chat_template.jinja").write_text(
        "{% for m in messages %}{{ 'w3' if m.role == 'user' else 'w4' }} {{ m.content }} </s> "
        "{% endfor %}{% if add_generation_prompt %}w4 {% endif %}"
    )
    write_jsonl(Path("pairs.jsonl"), pairs())
    texts = [
        {"id": f"text-{row}", "source": "ab"[row % 2], "text": pair["prompt"] + pair["rejected"]}
        for row, pair in enumerate(pairs(6))
    ]
    write_jsonl(Path("texts.jsonl"), texts)
    chat = [{"role": "user", "content": "w20 w21"}, {"role": "assistant", "content": "w22 w23"}]
    mixed = [
        {"id": "first", "text": "w5 w6 w7 w8"},
        {"prompt": "w9 w10 w11", "completion": " w12 w13"},
        {"prompt": "w14 w15", "chosen": " w16 w17", "rejected": " w18"},
        {"prompt": "w30 w31 w32", "completions": [" w33", " w34 w35"], "label": 1},
        {"messages": chat},
        {"input_ids": [40, 41, 42, 43], "loss_mask": [0, 1, 0, 1]},
    ]
    write_jsonl(Path("mixed.jsonl"), mixed)
    quiz = [
        {"q": pair["prompt"], "c": [pair["chosen"].strip(), pair["rejected"].strip()], "a": row % 2}
        for row, pair in enumerate(pairs(6))
    ]
    write_jsonl(Path("quiz.jsonl"), quiz)


def write_runs():
    for name, command in COMMANDS.items():
        succeeds(1, *command.split(), f"output.dir=finished/{name}", program=main)
        # An adapter names its base by an absolute path, which is the one thing edited here.
        for file in Path("finished", name).glob("model/adapter_config.json"):
            file.write_text(file.read_text().replace(f"{Path.cwd()}/", ""))
    for name, (run, ranks, fault, *more) in STOPS.items():
        arguments = [*COMMANDS[run].split(), *more, f"output.dir=stopped/{name}"]
        outcomes = forked(ranks, *arguments, faults={0: fault})
        assert {outcome.code for outcome in outcomes} == {128 + signal.SIGTERM}, outcomes
    stopped = {name: run for name, (run, *_) in STOPS.items()}
    write_json("runs.json", {"finished": COMMANDS, "stopped": stopped})


def write_surface():
    groups = {}
    for path in sorted(REPOSITORY.glob("conf/*/*.yaml")):
        groups.setdefault(path.parent.name, []).append(path.stem)
    defaults = surface.config()
    options = surface.options(groups | {"reference": groups["model"]})
    changes = {
        group: {
            option: {key: value for key, value in settings.items() if value != defaults.get(key)}
            for option, settings in each.items()
        }
        for group, each in options.items()
    }
    content = {
        "names": surface.names("model"),
        "bases": surface.bases(),
        "config": defaults,
        "options": changes,
        "launcher": surface.launcher(),
        "command_lines": dict.fromkeys(FLAGS, 0),
        "output_keys": surface.output_keys(Path()),
    }
    write_json("surface.json", content)


def write_json(name, sections):
    """With a line for each entry of a section, which keeps it small and easy to search."""

    def entries(section):
        return ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in section.items())

    parts = [f' "{title}": {{\n{entries(section)}\n }}' for title, section in sections.items()]
    Path(name).write_text("{\n" + ",\n".join(parts) + "\n}\n")


def trim():
    """Remove what no test needs."""
    spare = ["*/*/.hydra", "*/*/*.lock", "finished/*/model/README.md"]
    spare += [f"finished/{name}/checkpoints" for name in ("sft", "dpo", "lora")]
    for path in [path for pattern in spare for path in Path().glob(pattern)]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def refuse_local_paths():
    local = [str(path).encode() for path in (Path.home(), REPOSITORY, sys.prefix)]
    for file in filter(Path.is_file, Path().rglob("*")):
        assert not any(path in file.read_bytes() for path in local), f"{file} holds a local path"


if __name__ == "__main__":
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    # An adapter's checkpoint records its base's absolute path under a checksum. That folder is gone
    # when the tests run, as it is for a user who has moved a project.
    with TemporaryDirectory(prefix="seqtool-release-") as scratch, chdir(scratch):
        write_inputs()
        write_runs()
        write_surface()
        trim()
        refuse_local_paths()
        shutil.copytree(scratch, Path(__file__).parent / sys.argv[1], symlinks=True)

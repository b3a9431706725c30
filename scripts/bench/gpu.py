"""`make bench-gpu`: seqtool's Scorer beside the plain transformers loop, on a GPU.

It needs no network and no data. The models have the shapes of distilgpt2 and SmolLM2-135M and
random weights; the workloads are those of `make bench`, in random tokens. To try it without a GPU:

    python -m scripts.bench.gpu --device cpu --precision fp32 --layers 1 --scale 0.1 --repeats 1
"""

from __future__ import annotations

import tempfile
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

from scripts.bench.inputs import count, make_parser
from scripts.bench.markdown import machine, paragraph, progress, table
from scripts.bench.processes import Worker, set_threads
from scripts.bench.race import Rules, race, warm_up
from scripts.bench.race_tables import print_races
from scripts.bench.workloads import WORKLOADS, RandomText, build, describe

SHAPES: dict[str, dict[str, Any]] = {
    "distilgpt2": {"model_type": "gpt2", "num_hidden_layers": 6},
    "SmolLM2-135M": {
        "model_type": "llama",
        "vocab_size": 49152,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
    },
}
# bf16 keeps 8 bits of each activation and logit, so two right answers differ by hundredths.
TOLERANCES = {"bf16": 5e-2, "fp32": 1e-4}


def save_random_model(shape: str, layers: int | None, folder: str) -> int:
    """Returns the size of its vocabulary."""
    config = AutoConfig.for_model(**SHAPES[shape])
    config.num_hidden_layers = layers or config.num_hidden_layers
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return int(config.vocab_size)


def main() -> None:
    parser = make_parser(__doc__, data=False)
    for name, known in {"models": list(SHAPES), "workloads": list(WORKLOADS)}.items():
        parser.add_argument(f"--{name}", nargs="+", choices=known, default=known)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--precision", choices=list(TOLERANCES), default="bf16")
    parser.add_argument("--repeats", type=count, default=5)
    parser.add_argument("--batch-sizes", type=count, nargs="+", default=[1, 8, 32, 64])
    parser.add_argument("--scale", type=float, default=32, help="times each workload's records")
    parser.add_argument("--layers", type=count, help="instead of the model's own number")
    arguments = parser.parse_args()
    on_gpu = arguments.device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        parser.exit(2, f"This needs a CUDA device, and torch {torch.__version__} finds none.\n")
    set_threads(arguments.threads)
    disable_progress_bar()
    rules = Rules(
        arguments.repeats,
        arguments.batch_sizes,
        finalists=1,
        heat_tokens=50_000 if on_gpu else Rules.heat_tokens,
        tolerance=TOLERANCES[arguments.precision],
    )
    device = torch.cuda.get_device_name() if on_gpu else "No GPU"
    paragraph(f"{device}; {machine(arguments.threads)}; {arguments.precision}; random weights.")
    rows = [[name, describe(name, arguments.scale)] for name in arguments.workloads]
    table(["Workload", "Random tokens in the shape of"], rows)

    for shape in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            vocabulary = save_random_model(shape, arguments.layers, folder)
            model = {"model": folder, "device": arguments.device, "precision": arguments.precision}
            with Worker("seqtool", **model) as ours, Worker("transformers", **model) as plain:
                warm_up(ours)
                warm_up(plain)
                results = {}
                for name in arguments.workloads:
                    progress(f"{shape}, {name}")
                    records = build(name, RandomText(vocabulary), arguments.scale)
                    if on_gpu:  # new shapes compile kernels and grow the allocator's pool
                        ours.call("score", records=records)
                        plain.call("score", records=records, batch_size=max(rules.batch_sizes))
                    results[name] = race(records, ours, [plain], rules)
        depth = f", layers: {arguments.layers}" if arguments.layers else ""
        print_races(f"The shape of {shape}{depth}", results)


if __name__ == "__main__":
    main()

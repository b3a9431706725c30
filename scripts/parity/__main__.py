"""`make parity`: seqtool's command line against published values, lm-eval, TRL and llama.cpp.

The parts lambada, wikitext and task-* take several minutes each on a CPU; a -quick form reads the
first 100 rows. It exits with 1 if any figure differs by more than is allowed.
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from scripts.bench.inputs import make_parser
from scripts.bench.markdown import machine, paragraph
from scripts.bench.processes import set_threads
from scripts.parity.architectures import every_architecture
from scripts.parity.batches import trainer_batches
from scripts.parity.checks import Check, print_checks
from scripts.parity.dpo_recipe import recipe_losses
from scripts.parity.gguf_files import architectures, tokenizers
from scripts.parity.lm_eval_runs import mixed_tasks
from scripts.parity.losses import first_losses
from scripts.parity.objectives import objectives
from scripts.parity.published import lambada, wikitext
from scripts.parity.quantised import quantised_copies
from scripts.parity.rolling import rolling
from scripts.parity.tasks import longest_items, published_tasks, task_scores, task_tokens
from scripts.parity.templates import stock_templates, turns_from_tokens


def samplers(data: Path, scratch: Path) -> list[Check]:
    from scripts.parity.samplers import sampler_causes  # It imports torch, once threads are set.

    return sampler_causes(data, scratch)


# For each part: its title, whose figures it is held to, and what runs it.
PARTS: dict[str, tuple[str, str, Callable[[Path, Path], list[Check]]]] = {
    "lambada-quick": ("GPT-2 on 100 rows of LAMBADA", "Reference", partial(lambada, quick=True)),
    "wikitext-quick": (
        "GPT-2 on 100 rows of WikiText-2, protocol=hf_guide",
        "Reference",
        partial(wikitext, quick=True),
    ),
    "lm-eval": ("Documents' log-likelihoods, protocol=lm_eval", "lm-eval", rolling),
    "task-tokens": ("The presets' requests, on whole files", "lm-eval", task_tokens),
    "task-scores": ("The presets' scores, and the model for lm-eval", "lm-eval", task_scores),
    "task-longest": ("The presets' longest items", "lm-eval, fp64 softmax", longest_items),
    "task-results": ("GPT-2 on ARC-Challenge, PIQA and WinoGrande", "Published", published_tasks),
    "lm-eval-runs": ("Mixed tasks by the back end, and compare", "Reference", mixed_tasks),
    "trl-recipe": ("The manual's DPOTrainer, SmolLM2-135M", "TRL", recipe_losses),
    "trl": ("The first steps' losses, SmolLM2-135M", "TRL", first_losses),
    "objectives": ("A step of GRPO, IPO, SimPO and distillation", "TRL", objectives),
    "samplers": ("Faults planted in a sampler's log-probs, distilgpt2", "Trials", samplers),
    "templates": ("Chat masks on trl's templates", "Wanted", stock_templates),
    "batches": ("check_batches on TRL's trainers and on Trainer", "Wanted", trainer_batches),
    "token-turns": ("Turns from tokens alone, on trl's templates", "Wanted", turns_from_tokens),
    "architectures": ("Every causal architecture, tiny", "Wanted", every_architecture),
    "gguf-models": ("A tiny GGUF file of each architecture", "llama.cpp", architectures),
    "gguf-tokenizers": ("Tokenizers that are rebuilt from GGUF files", "llama.cpp", tokenizers),
    "gguf-kl": ("SmolLM2-135M, quantised by llama.cpp", "llama.cpp in F32", quantised_copies),
    "lambada": ("GPT-2 on LAMBADA", "Reference", partial(lambada, quick=False)),
    "wikitext": (
        "GPT-2 on WikiText-2, protocol=hf_guide",
        "Reference",
        partial(wikitext, quick=False),
    ),
}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    arguments = parser.parse_args()
    set_threads(arguments.threads)
    paragraph(f"{machine(arguments.threads)}; fp32.")
    failed = []
    for part in arguments.parts:
        title, reference, run = PARTS[part]
        paragraph(f"### {title}")
        with tempfile.TemporaryDirectory() as scratch:
            checks = run(arguments.data, Path(scratch))
        print_checks(reference, checks)
        failed += [f"{part}: {check.name}" for check in checks if not check.holds]
    if failed:
        raise SystemExit("These differ: " + "; ".join(failed))


if __name__ == "__main__":
    main()

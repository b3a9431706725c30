"""Each objective's loss from full logits, one sequence at a time, and the records for it."""

import random
from functools import partial

import torch
import torch.nn.functional as F

from tests.training import plain

TOP_K = 5


def groups():
    """Completions that start alike share predictions, and still have their own advantages."""
    draw, records = random.Random(0), []

    def ids(count):
        return [draw.randrange(3, 97) for _ in range(count)]

    for prompt, lengths in [(ids(9), (1, 12, 4, 4)), (ids(3), (6, 2)), (ids(5), (3, 3, 7))]:
        completions = [[7, 8][: draw.randrange(3)] + ids(length) for length in lengths]
        rewards = [draw.random() for _ in lengths] if len(lengths) != 2 else [0.1, 0.1]
        sampled = [[draw.uniform(-6.5, -3.5) for _ in each] for each in completions]
        records.append({"prompt_ids": prompt, "completion_ids": completions, "rewards": rewards})
        if len(lengths) == 4:
            records[-1]["action_log_probs"] = sampled
    return records


def weighted_pairs():
    return [pair | {"weight": w} for pair, w in zip(plain.pairs(3), (0.5, 1, 3), strict=True)]


def distributions(model, prompt, reply, temperature=1.0):
    """[len(reply), V]"""
    logits = model(input_ids=torch.tensor([prompt + reply[:-1]]), use_cache=False).logits[0]
    return (logits[len(prompt) - 1 :].double() / temperature).log_softmax(1)


def log_probs(model, prompt, reply, temperature=1.0):
    return distributions(model, prompt, reply, temperature)[range(len(reply)), reply]


def side(pair, name):
    prompt, reply = ([int(word[1:]) for word in pair[key].split()] for key in ("prompt", name))
    return prompt, [*reply, plain.EOS]


def weighted_mean(per_token, records):
    terms = [(per_token(*side(r, "chosen")), r.get("weight", 1)) for r in records]
    return sum(w * t.sum() for t, w in terms) / sum(w * len(t) for t, w in terms)


def sft(model, other, records):
    return weighted_mean(lambda *ids: -log_probs(model, *ids), records)


def preference(kind, model, other, records, sft_weight=0.0):
    losses = []
    for pair in records:
        ours, theirs = (
            [log_probs(each, *side(pair, name)) for name in ("chosen", "rejected")]
            for each in (model, other)
        )
        chosen, rejected = (a - b.detach() for a, b in zip(ours, theirs, strict=True))
        losses.append(
            {
                "dpo": -F.logsigmoid(0.1 * (chosen.sum() - rejected.sum())),
                "ipo": (chosen.mean() - rejected.mean() - 1 / (2 * 0.7)) ** 2,
                "simpo": -F.logsigmoid(2 * (ours[0].mean() - ours[1].mean()) - 0.3),
            }[kind]
        )
    return torch.stack(losses).mean() + sft_weight * sft(model, other, records)


def distill(model, teacher, records, temperature=1.0, reverse=False, sft_weight=0.0, top_k=None):
    def divergence(*ids):
        ours, theirs = (distributions(each, *ids, temperature) for each in (model, teacher))
        theirs = theirs.detach()
        if top_k:
            theirs, best = theirs.topk(top_k)
            ours, theirs = ours.gather(1, best), theirs.log_softmax(1)
        ours, theirs = (theirs, ours) if reverse else (ours, theirs)
        return F.kl_div(ours, theirs, reduction="none", log_target=True).sum(1)

    return weighted_mean(divergence, records) + sft_weight * sft(model, teacher, records)


def grpo(model, other, records, reduction="dapo", sequence=False, temperature=1.0, beta=0.0):
    terms = []
    for record in records:
        rewards = torch.tensor(record["rewards"], dtype=torch.float64)
        for at, advantage in enumerate((rewards - rewards.mean()) / (rewards.std() + 1e-4)):
            ids = record["prompt_ids"], record["completion_ids"][at]
            ours, sampled = log_probs(model, *ids, temperature), record.get("action_log_probs")
            change = ours - (torch.tensor(sampled[at]) if sampled else ours.detach())
            ratio = (change.mean() if sequence else change).exp()
            gap = log_probs(other, *ids, temperature).detach() - ours
            kl = (gap.exp() - gap - 1) * change.exp()
            terms.append(
                beta * kl - torch.min(ratio * advantage, ratio.clamp(0.8, 1.3) * advantage)
            )
    if reduction == "grpo":
        return torch.stack([each.mean() for each in terms]).mean()
    return (
        torch.cat(terms).mean() if reduction == "dapo" else torch.cat(terms).sum() / len(terms) / 16
    )


def entropy_bonus(model, other, records):
    def per_token(*ids):
        ours = distributions(model, *ids, 0.8)
        return -log_probs(model, *ids, 0.8) + 0.3 * (ours.exp() * ours).sum(1)

    return weighted_mean(per_token, records)


GRPO = "objective=grpo objective.clip_high=0.3"
# For each case: its records, its settings, and its loss. OTHER and SCORES stand for folders.
CASES = {
    "sft": (weighted_pairs, "", sft),
    "dpo": (
        partial(plain.pairs, 3),
        "objective=dpo reference=OTHER objective.sft_weight=0.5",
        partial(preference, "dpo", sft_weight=0.5),
    ),
    "ipo": (
        partial(plain.pairs, 3),
        "objective=dpo reference=OTHER objective.loss=ipo objective.beta=0.7",
        partial(preference, "ipo"),
    ),
    "simpo": (
        partial(plain.pairs, 3),
        "objective=simpo objective.gamma=0.3",
        partial(preference, "simpo"),
    ),
    "dapo": (groups, GRPO, grpo),
    "grpo": (
        groups,
        f"{GRPO} objective.reduction=grpo objective.temperature=0.7 objective.beta=0.1 "
        "reference=OTHER",
        partial(grpo, reduction="grpo", temperature=0.7, beta=0.1),
    ),
    "dr_grpo": (
        groups,
        f"{GRPO} objective.reduction=dr_grpo objective.max_completion_length=16 "
        "objective.ratio=sequence",
        partial(grpo, reduction="dr_grpo", sequence=True),
    ),
    "forward": (weighted_pairs, "objective=distill reference=OTHER", distill),
    "reverse": (
        weighted_pairs,
        "objective=distill reference=OTHER objective.reverse=true objective.temperature=2 "
        "objective.sft_weight=0.25",
        partial(distill, reverse=True, temperature=2, sft_weight=0.25),
    ),
    "top-k": (
        weighted_pairs,
        "objective=distill objective.reference_scores=SCORES objective.temperature=1.5 "
        "objective.sft_weight=0.25",
        partial(distill, temperature=1.5, sft_weight=0.25, top_k=TOP_K),
    ),
    "own": (
        partial(plain.pairs, 3),
        "objective._target_=tests.training.own.EntropyBonus objective.args.bonus=0.3",
        entropy_bonus,
    ),
}

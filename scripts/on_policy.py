"""GRPO in a loop of your own: sample with `model.generate`, and learn through `Scorer.log_probs`.

distilgpt2 is rewarded for putting a number into its continuation. Run: python scripts/on_policy.py
"""

import argparse
import re

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import seqtool

PROMPTS = ["My neighbour told me that", "The best part of the trip was", "In the garden we found"]
GROUP, NEW_TOKENS, TEMPERATURE = 8, 12, 1.0


def reward(completion: str) -> float:
    return float(re.search(r"\d", completion) is not None)


def main(name: str, steps: int, lr: float) -> list[float]:
    """Returns each step's mean reward."""
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(name).eval()  # no dropout, as in sampling
    scorer = seqtool.Scorer(model, tokenizer)
    optimizer = torch.optim.AdamW(model.parameters(), lr, weight_decay=0)
    repeated = [prompt for prompt in PROMPTS for _ in range(GROUP)]
    prompts = tokenizer(repeated, padding=True, return_tensors="pt")
    # Without top_k=0, generate would sample from another distribution than the one that learns.
    sampling = {"do_sample": True, "temperature": TEMPERATURE, "top_k": 0, "top_p": 1.0}

    means = []
    for step in range(1, steps + 1):
        ids = model.generate(
            **prompts, **sampling, max_new_tokens=NEW_TOKENS, pad_token_id=tokenizer.pad_token_id
        )
        completions = ids[:, prompts["input_ids"].shape[1] :]
        is_eos = (completions == tokenizer.eos_token_id).long()
        sampled = (is_eos.cumsum(1) - is_eos == 0).long()  # up to and including the first EOS
        attention_mask = torch.cat([prompts["attention_mask"], sampled], 1)
        loss_mask = torch.cat([torch.zeros_like(prompts["attention_mask"]), sampled], 1)

        texts = tokenizer.batch_decode(completions, skip_special_tokens=True)
        rewards = torch.tensor([reward(text) for text in texts]).view(-1, GROUP)
        centred = rewards - rewards.mean(1, keepdim=True)
        advantages = (centred / (rewards.std(1, keepdim=True) + 1e-4)).view(-1, 1)

        # With one update for each sample, GRPO's ratio is 1 and nothing is clipped.
        logprobs = scorer.log_probs(ids, attention_mask, loss_mask, TEMPERATURE)
        (-(logprobs * advantages).sum() / loss_mask.sum()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        means.append(rewards.mean().item())
        print(f"step {step:2}: reward {means[-1]:.2f}  {PROMPTS[0] + texts[0]!r}")
    return means


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--lr", type=float, default=5e-5)
    arguments = parser.parse_args()
    main(arguments.model, arguments.steps, arguments.lr)

"""The plain, slow, obviously right answer: one row at a time, with full logits."""

import torch


def distributions(model, ids, temperature=1.0):
    """[n - 1, V] log-probs of each next token."""
    with torch.no_grad():
        logits = model(input_ids=torch.as_tensor(ids)[None, :-1].to(model.device)).logits[0]
    return (logits.double() / temperature).log_softmax(-1).cpu()


def log_probs(model, ids, temperature=1.0):
    """[n - 1] log-probs of ids[1:]."""
    targets = torch.as_tensor(ids)[1:, None]
    return distributions(model, ids, temperature).gather(1, targets)[:, 0].numpy()

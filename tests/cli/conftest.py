import json

import pytest

from tests.training import plain


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A folder with `base`, `held.jsonl`, `quiz.jsonl` and `run`, which a real Trainer has filled.

    `run` has checkpoints after steps 4, 8 and 12, of 16 tokens and a quarter of an epoch each.
    """
    from transformers import AutoTokenizer, Trainer, TrainingArguments

    folder = tmp_path_factory.mktemp("trained")
    base = plain.save_model(folder / "base")
    ids = [[3 + (row + at) % 9 for at in range(8)] for row in range(8)]
    arguments = TrainingArguments(
        folder / "run", max_steps=12, save_steps=4, per_device_train_batch_size=2,
        learning_rate=1e-2, report_to="tensorboard", use_cpu=True, disable_tqdm=True,
        include_num_input_tokens_seen="all",
    )  # fmt: skip
    Trainer(
        plain.load(base),
        arguments,
        train_dataset=[{"input_ids": row, "labels": row} for row in ids],
        processing_class=AutoTokenizer.from_pretrained(base),
    ).train()
    texts = [" ".join(f"w{3 + (row + at) % 9}" for at in range(5 + row)) for row in range(12)]
    files = {
        "held.jsonl": [{"text": text} for text in texts],
        "quiz.jsonl": [{"q": text, "options": ["w4", "w50"], "right": 0} for text in texts],
    }
    for name, rows in files.items():
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder

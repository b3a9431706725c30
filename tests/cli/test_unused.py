import pytest

from seqtool.cli.unused import unused_settings
from seqtool.config.fields import Command
from tests.cli import command_line, write_jsonl
from tests.training import plain


@pytest.fixture
def warnings(tmp_path):
    def of(command, *settings):
        config = plain.parsed(command, "gpt2", write_jsonl(tmp_path / "a.jsonl", []), *settings)
        return list(unused_settings(settings, config, Command[command.upper()]))

    return of


@pytest.mark.parametrize(
    ("command", "settings"),
    [
        ("eval_ppl", "train.lr=1 score.top_k=3 objective=dpo check.rows=[1] seed=3 logger.step=1"),
        (
            "eval_ppl",
            "data.split=test data.delimiter=; reference.revision=x interval.iterations=200",
        ),
        ("score_logprobs", "interval.tokens=true score.layers=[0,1,2] collator.batch_size=2"),
        ("collate_check", "precision=bf16 device=cpu reference=gpt2 output.keep=a train.lr=1"),
        ("train", "objective.beta=1 train.valid_every=2 score.entropy=true logger.train_tokens=1"),
    ],
)
def test_each_setting_without_effect_is_named(warnings, command, settings):
    found = warnings(command, *settings.split())
    keys = [setting.partition("=")[0] for setting in settings.split()]
    assert len(found) == len(keys) and all(map(str.__contains__, found, keys))


@pytest.mark.parametrize(
    ("command", "settings"),
    [
        ("eval_ppl", "interval.tokens=true seed=3 output.keep=a logger=wandb logger.step=1"),
        ("eval_ppl", "reference=gpt2 reference.precision=fp32 +data.template_args.a=1 chunk=small"),
        ("score_logprobs", "data.group_by=a score.hidden_states=true score.layers=[0,1,2]"),
        ("collate_check", "objective=dpo train.batch_size=2 parallel=sp2 data.columns.text=a"),
        ("train", "objective=dpo objective.beta=1 train.valid.a=b train.valid_every=2 seed=1"),
    ],
)
def test_settings_in_use_get_no_warning(warnings, command, settings):
    assert warnings(command, *settings.split()) == []


def test_it_is_a_warning_and_no_error(quick_model, tmp_path):
    own = ["data.sets.a.path=seqtool:sample.jsonl", "data.sets.a.limit=1", "data.sets.a.config=x"]
    outcome = command_line(
        "eval-ppl", f"model={quick_model}", f"output.dir={tmp_path}", "train.lr=1", *own
    )
    assert outcome.code == 0 and outcome.stderr.count("Warning: ") == 2
    assert "eval-ppl does not use train.lr." in outcome.stderr
    assert "data.sets.a.config has no effect without hf: data." in outcome.stderr


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        ("eval-ppl data=sample data.split=test", "The whole file would be read"),
        ("eval-tasks task=sample-quiz data.template_date=2020-01-01", "Add task.chat=true"),
        ("eval-tasks task=sample-quiz task.shot_order=fresh", "Add task.shots="),
        ("train data=sample-pairs objective.beta=0.2", "Name the objective"),
        ("eval-tasks task=sample-quiz -m seed=1,2", "All the jobs of this sweep would be the same"),
    ],
)
def test_a_setting_that_promises_another_number_is_refused(tmp_path, command, advice):
    outcome = command_line(*command.split(), f"output.dir={tmp_path}")
    assert outcome.code == 2 and advice in outcome.stderr, outcome.stderr

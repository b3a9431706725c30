"""The dataclass schemas of conf/. Below the command line, code sees only these.

Each setting declares which commands use it and what it binds, or takes both from its section.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any

from seqtool.config.fields import (
    ANY_COMMAND,
    WITH_DATA,
    Binds,
    Command,
    at_least,
    one_of,
    positive,
    section,
    setting,
)

CHECK, EVAL, SCORE, TRAIN, TASKS, EXPORT = Command
_WITH_WEIGHTS = EVAL | SCORE | TRAIN | TASKS
_WITH_RECORDS = WITH_DATA & ~TASKS  # a task reads its rows by its own keys
_SAMPLE = "seqtool:"  # a path with this prefix names one of the bundled samples

STANDARD_INPUT = ("-", "/dev/stdin", "/dev/fd/0", "/proc/self/fd/0")  # its names as a data path
PRECISIONS = ("auto", "fp32", "bf16", "fp16", "amp_bf16", "amp_fp16")
QUANTISATIONS = ("nf4", "int8")
USUAL_SAVE_EVERY = 500
USUAL_KEPT = 2  # checkpoints


@section(ANY_COMMAND)
@dataclass
class ModelConfig:
    path: str | None = None  # a Hub id, a folder or a checkpoint
    revision: str | None = None
    tokenizer: str | None = None  # None: the model's own
    adapter: str | None = None  # a peft adapter, or "none" to pass over one beside the weights
    chat_template: str | None = None  # a Jinja file, or the template itself
    trust_remote_code: bool = False
    # Whether a quantisation may fetch its kernels from the Hub.
    hub_kernels: bool = setting(False, used_by=_WITH_WEIGHTS, binds=Binds.WORK)
    init: str | None = one_of(None, "random", binds=Binds.WORK)  # None: the stored weights
    config: dict[str, Any] = setting({}, binds=Binds.WORK)  # values that replace config.json's
    # How bitsandbytes rounds the weights on loading. None: as the adapter was trained, if it was.
    quantize: str | None = one_of(
        None, *QUANTISATIONS, "none", used_by=_WITH_WEIGHTS, binds=Binds.WORK
    )


@section(EVAL | SCORE | TRAIN)
@dataclass
class ReferenceConfig(ModelConfig):
    precision: str | None = one_of(None, *PRECISIONS)  # None: the model's


@section(_WITH_WEIGHTS)
@dataclass
class PrecisionConfig:
    name: str = one_of(*PRECISIONS)


@section(_WITH_WEIGHTS)
@dataclass
class ChunkConfig:
    size: int | None = at_least(1, None)  # tokens in a head tile; None: by the device


@section()
@dataclass
class ParallelConfig:
    sp_degree: int = at_least(1, 1)
    shard_weights: bool = setting(False, used_by=_WITH_WEIGHTS)
    timeout: int = at_least(1, 600)  # seconds that a rank waits for the others


@section(_WITH_RECORDS, Binds.ROWS)
@dataclass
class Columns:
    """The file's own name for each standard key, such as `choices.text`. None: the standard one."""

    text: str | None = None
    prompt: str | None = None
    completion: str | None = None
    completions: str | None = None
    label: str | None = None
    chosen: str | None = None
    rejected: str | None = None
    messages: str | None = None
    system: str | None = None
    tools: str | None = None
    images: str | None = None
    input_ids: str | None = None
    loss_mask: str | None = None
    id: str | None = setting(None, used_by=EVAL | SCORE | TASKS, binds=Binds.FILES)
    weight: str | None = setting(None, used_by=CHECK | TRAIN)
    action_log_probs: str | None = None


@section(binds=Binds.TOKENS)
@dataclass
class DataConfig:
    # Reading
    path: str | None = setting(None, binds=Binds.NOTHING)  # a file, folder, glob or hf:<id>
    name: str | None = setting(None, binds=Binds.NOTHING)  # None: taken from the path
    sets: dict[str, Any] = setting({}, binds=Binds.NOTHING)  # a name -> a path, or its own keys
    limit: int | None = at_least(1, None, binds=Binds.ROWS)
    format: str = one_of(
        "auto", "jsonl", "json", "text", "csv", "tsv", "parquet", "arrow", "shards", "harmony"
    )
    split_on: str | None = one_of(None, "line", "blank_line", binds=Binds.ROWS)
    encoding: str | None = setting(None, binds=Binds.ROWS)  # for text in neither UTF-8 nor UTF-16
    delimiter: str | None = setting(None, binds=Binds.ROWS)  # of a CSV file; by default detected
    header: list[str] | None = setting(None, binds=Binds.ROWS)  # of a table without a header row
    config: str | None = setting(None, binds=Binds.ROWS)  # of a Hub data set, as are the next three
    split: str | None = setting(None, binds=Binds.ROWS)
    revision: str | None = setting(None, binds=Binds.ROWS)
    streaming: bool = setting(True, binds=Binds.NOTHING)
    max_record_bytes: int = at_least(1, 32 * 2**20, binds=Binds.NOTHING)
    on_error: str = one_of("error", "skip", used_by=_WITH_WEIGHTS, binds=Binds.NOTHING)

    # Records
    columns: Columns = field(default_factory=Columns)
    group_by: str | None = setting(None, used_by=_WITH_WEIGHTS, binds=Binds.FILES)
    append_eos: bool | None = setting(None, used_by=_WITH_RECORDS)  # None: on only for training
    # Between a plain prompt and a completion that runs into it.
    add_space: bool = setting(False, used_by=_WITH_RECORDS)
    max_length: int | None = at_least(2, None)  # None: the model's context
    # None: right for training, and left otherwise.
    truncate: str | None = one_of(None, "left", "right", "error", used_by=_WITH_RECORDS)

    # Chats
    # auto: "each" in training where one render would lose a reply's reasoning, and else "all".
    turns: str = one_of("auto", "all", "last", "each", used_by=_WITH_RECORDS)
    # The Harmony channels that are targets; None: all.
    channels: list[str] | None = setting(None, used_by=_WITH_RECORDS)
    template_args: dict[str, Any] = field(default_factory=dict)
    template_date: str = "2025-01-01"  # what a template sees as today, so that runs repeat
    max_image_pixels: int = at_least(1, 50_000_000, used_by=_WITH_RECORDS)

    # Token rows
    mask_left: int | None = at_least(0, None, used_by=_WITH_RECORDS)
    mask_token: int | None = at_least(0, None, used_by=_WITH_RECORDS)
    squash: bool = setting(False, used_by=_WITH_RECORDS)

    # One document, typed in place of a path. Its fingerprint binds a rerun, as a file's does.
    text: str | None = setting(None, used_by=_WITH_RECORDS, binds=Binds.NOTHING)

    # A folder of tokenised data that runs share. None: tokens/ in the folder of the run or sweep.
    cache: str | None = setting(None, binds=Binds.NOTHING)

    # Consecutive rows with the same value in this column are the words of one text. "none" says
    # that single words are meant to stand alone.
    join_by: str | None = setting(None, used_by=_WITH_RECORDS, binds=Binds.ROWS)

    @property
    def joins_words(self) -> bool:
        return self.join_by not in (None, "none")

    @property
    def source(self) -> str:
        """What messages and provenance call the data."""
        if not self.path:
            return "The input" if self.text is None else "data.text"
        return source_name(self.path)


def source_name(path: str) -> str:
    return "standard input" if path in STANDARD_INPUT else path


@section(CHECK | TASKS, Binds.TOKENS)
@dataclass
class TaskConfig:
    """A benchmark. A key that is None takes the value of the included task, or else its default."""

    include: list[str] = setting([], binds=Binds.NOTHING)  # presets or YAML files to start from
    name: str | None = setting(None, binds=Binds.NOTHING)
    data: dict[str, Any] = setting({}, binds=Binds.NOTHING)  # its source, as `data` keys
    configs: list[str] | None = setting(None, binds=Binds.NOTHING)  # of the Hub, read in turn

    # Each is a column or a template.
    description: str | None = None  # comes before the shots
    prompt: str | None = None
    choices: Any = None  # one that gives a list, or a list of them
    answer: str | None = None
    target: str | None = None  # scored in place of the choices, which then end the prompt

    answer_is: str | None = one_of(None, "index", "number", "letter", "text")  # None: as it fits
    delimiter: str | None = None  # before the scored text; by default a space
    chat: bool | None = None
    bos: bool | None = None  # None: as the tokenizer does
    mutual_info: bool | None = None

    shots: int | None = at_least(0, None)
    shot_order: str | None = one_of(None, "fixed", "fresh")
    shot_data: str | None = setting(None, binds=Binds.NOTHING)  # its content binds instead
    shot_split: str | None = setting(None, binds=Binds.NOTHING)
    shots_by: str | None = None  # a column whose value an item's shots must share
    shot_delimiter: str | None = None  # by default `delimiter`
    spare_shot: bool | None = None  # whether a fresh draw takes one more than it uses


_BOS_SPELLINGS = {"true": "always", "false": "never", "none": "never"}


@section(_WITH_RECORDS)
@dataclass
class ProtocolConfig:
    name: str = "default"  # only a label: the other settings are the protocol
    window: int | None = at_least(1, None)  # None: the model's context (`sliding`: at most 4,096)
    stride: int | None = at_least(1, None)  # None: all the targets that fit
    bos: str = one_of("auto", "always", "never", "tokenizer", "prefix")
    layout: str = one_of("sliding", "rolling", "strided", "chunks")
    join: str | None = None  # what joins all rows into one document; None: each stands alone
    words: str = one_of("split", "regex")  # `str.split()`, or the pieces of `re.split(r"\s+")`

    def __post_init__(self) -> None:
        self.bos = _BOS_SPELLINGS.get(str(self.bos).lower(), self.bos)


@section()
@dataclass
class CollatorConfig:
    name: str = one_of(
        "auto", "packed", "training", "padded", "preference", "serving", "vlm", "regions"
    )
    max_tokens: int | None = at_least(1, None)  # a batch's budget; None: by the device
    # The user's own collate function, or a class and the keywords that it is made with.
    _target_: str | None = setting(None, used_by=CHECK)
    args: dict[str, Any] = setting({}, used_by=CHECK)

    # Region captions
    regions: str = one_of("pad", "min", used_by=CHECK)
    virtual_bos: bool = setting(False, used_by=CHECK)
    batch_size: int = at_least(1, 8, used_by=CHECK)  # in images


@section(CHECK)
@dataclass
class CheckConfig:
    purpose: str = one_of("train", "eval")
    ignore: list[str] = setting([], used_by=CHECK | TRAIN)  # rules that are switched off
    fatal: list[str] = setting([], used_by=CHECK | TRAIN)  # warnings that count as errors
    batches: int = at_least(0, 1)  # how many to show of each data set
    rows: list[int] = field(default_factory=list)  # records to show in full, instead of batches
    write_clean: bool = False  # whether to write the records that pass, and those left out


@section(SCORE, Binds.WORK)
@dataclass
class ScoreConfig:
    temperature: float = positive(1.0, used_by=EVAL | SCORE)
    top_k: int = at_least(0, 0)
    entropy: bool = False
    offsets: bool = setting(False, binds=Binds.FILES)
    hidden_states: bool = False
    layers: list[int] | None = None  # of hidden_states; None: EAGLE-3's three


@section()
@dataclass
class OutputConfig:
    dir: str | None = setting(None, used_by=ANY_COMMAND)  # None: Hydra's run folder
    overwrite: bool = setting(False, used_by=_WITH_WEIGHTS | EXPORT)
    # Columns that are copied to the output.
    keep: list[str] = setting([], used_by=EVAL | SCORE | TASKS, binds=Binds.FILES)
    # A table beside scores.jsonl, and what each of its rows is. Either one asks for it.
    table: str | None = one_of(None, "csv", "parquet", used_by=SCORE, binds=Binds.FILES)
    unit: str | None = one_of(None, "record", "token", "word", used_by=SCORE, binds=Binds.FILES)
    # Whether scores.jsonl leaves out the lists that have an entry for each token.
    omit_tokens: bool = setting(False, used_by=SCORE, binds=Binds.FILES)
    # Whether the model's whole distributions are stored, for a later `reference=<output.dir>`.
    as_reference: bool = setting(False, used_by=EVAL | SCORE)


@section(EVAL | TRAIN, Binds.FILES)
@dataclass
class IntervalConfig:
    """open_lm's two percentile bootstraps. The default interval has no settings."""

    sequences: bool = False
    tokens: bool = False
    iterations: int = at_least(100, 1000)
    max_population: int = at_least(100, 100_000)  # values kept to resample from


@section(EVAL | TASKS | TRAIN)
@dataclass
class LoggerConfig:
    wandb: bool = False
    tensorboard: bool = False
    name: str | None = None  # runs with one name form one curve
    dir: str | None = None  # where the trackers write; None: the run's folder
    project: str | None = None  # wandb's; None: WANDB_PROJECT, else "seqtool"
    # Where the evaluated checkpoint lies on the curve.
    step: int | None = at_least(0, None, used_by=EVAL | TASKS)
    epoch: float | None = at_least(0, None, used_by=EVAL | TASKS)
    train_tokens: int | None = at_least(0, None, used_by=EVAL | TASKS, binds=Binds.FILES)


@section(TRAIN)
@dataclass
class ObjectiveConfig:
    name: str = setting("sft", used_by=CHECK | TRAIN)  # a module of training/objectives/
    beta: float | None = at_least(0, None)  # None: the objective's own default
    reference_scores: str | None = None  # an output of score-logprobs, instead of a reference pass
    sft_weight: float = at_least(0, 0.0)  # of SFT's loss, added to the objective's own
    temperature: float = positive(1.0)  # GRPO's sampler's, or both models' in distillation

    loss: str = one_of("sigmoid", "ipo", used_by=CHECK | TRAIN)  # DPO's
    gamma: float = at_least(0, 0.5)  # SimPO's margin
    reverse: bool = False  # distillation takes KL(model | teacher)

    # GRPO
    reduction: str = one_of("dapo", "grpo", "dr_grpo")
    max_completion_length: int = at_least(1, 512)  # what dr_grpo divides by; it cuts nothing
    ratio: str = one_of("token", "sequence")
    clip_low: float = at_least(0, 0.2)
    clip_high: float = at_least(0, 0.2)
    reward_column: str | None = setting(None, used_by=CHECK | TRAIN)
    group_column: str | None = setting(None, used_by=CHECK | TRAIN)  # None: by their prompts
    scale_rewards: bool = True  # by their group's deviation

    # The user's own subclass of Objective, and the keywords that it is made with.
    _target_: str | None = setting(None, used_by=CHECK | TRAIN)
    args: dict[str, Any] = setting({}, used_by=CHECK | TRAIN)


@section(TRAIN, Binds.WORK)
@dataclass
class LoraConfig:
    rank: int | None = at_least(1, None)  # None: train all the weights
    alpha: float | None = positive(None)  # None: twice the rank
    dropout: float = at_least(0, 0.0)
    modules: list[str] | None = None  # None: every linear layer but the head


@section(TRAIN, Binds.WORK)
@dataclass
class TrainConfig:
    epochs: int = at_least(1, 1, used_by=CHECK | TRAIN)
    # This overrides epochs, cycling the data. So does `tokens`.
    steps: int | None = at_least(1, None, used_by=CHECK | TRAIN)
    # Over all ranks, in the objective's items.
    batch_size: int = at_least(1, 8, used_by=CHECK | TRAIN)
    shuffle: bool = setting(True, used_by=CHECK | TRAIN)

    optimizer: str = one_of("adamw", "sgd")
    lr: float | None = at_least(0, None)  # None: by the objective, and higher for LoRA
    betas: list[float] = field(default_factory=lambda: [0.9, 0.999])
    weight_decay: float = at_least(0, 0.0)
    warmup_steps: int = at_least(0, 0)
    schedule: str = one_of("linear", "cosine", "constant", "wsd")
    max_grad_norm: float | None = positive(1.0)  # None: no clipping
    # The weight of a mixture of experts' balancing loss. None: as the model's config says. A rerun
    # must repeat the resolved weight, which train adds to the run's identity.
    router_loss: float | None = at_least(0, None, binds=Binds.NOTHING)

    lora: LoraConfig = field(default_factory=LoraConfig)
    activation_checkpointing: bool = setting(False, binds=Binds.NOTHING)

    valid: dict[str, Any] = setting({}, binds=Binds.NOTHING)  # as data.sets
    # In steps. The last step is always validated.
    valid_every: int = at_least(1, 100, binds=Binds.NOTHING)
    # For these two, None means as the stored run had it, and in a new run the usual value.
    save_every: int | None = at_least(1, None, binds=Binds.NOTHING)  # steps
    keep_checkpoints: int | str | None = at_least(1, None, or_word="all", binds=Binds.NOTHING)

    freeze: list[str] | None = None  # modules or weights that do not learn
    valid_tasks: list[str] = setting([], binds=Binds.NOTHING)  # presets or YAML files
    keep_best: str | None = setting(None, binds=Binds.NOTHING)  # a validation figure
    # How many of the newest checkpoints keep the optimiser's state. None: all that are kept.
    keep_resumable: int | None = at_least(1, None, binds=Binds.NOTHING)

    tokens: int | None = at_least(1, None, used_by=CHECK | TRAIN)  # the targets to train on
    # Each data set's share of the targets. A rerun must repeat the shares as fractions of their
    # sum, which train adds to the run's identity.
    mix: dict[str, Any] = setting({}, used_by=CHECK | TRAIN, binds=Binds.NOTHING)

    decay_steps: int | None = at_least(1, None)  # of `wsd`; None: a fifth of the steps
    min_lr: float = at_least(0, 0.0)  # the floor of any decay
    # How many held-out prompts the model answers before and after training.
    samples: int = at_least(0, 0, binds=Binds.NOTHING)


@section(EXPORT)
@dataclass
class ExportConfig:
    merge: bool = False  # whether an adapter is added into its base's weights
    dtype: str = one_of("fp32", "bf16", "fp16")


@section()
@dataclass
class Config:
    model: ModelConfig = field(default_factory=ModelConfig)
    reference: ReferenceConfig = field(default_factory=ReferenceConfig)
    data: DataConfig = field(default_factory=DataConfig)
    protocol: ProtocolConfig = field(default_factory=ProtocolConfig)
    collator: CollatorConfig = field(default_factory=CollatorConfig)
    chunk: ChunkConfig = field(default_factory=ChunkConfig)
    precision: PrecisionConfig = field(default_factory=PrecisionConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    score: ScoreConfig = field(default_factory=ScoreConfig)
    interval: IntervalConfig = field(default_factory=IntervalConfig)
    check: CheckConfig = field(default_factory=CheckConfig)
    objective: ObjectiveConfig = field(default_factory=ObjectiveConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    logger: LoggerConfig = field(default_factory=LoggerConfig)
    output: OutputConfig = field(default_factory=OutputConfig)
    seed: int = setting(0, used_by=ANY_COMMAND)
    device: str = setting("auto", used_by=_WITH_WEIGHTS)
    task: TaskConfig = field(default_factory=TaskConfig)
    export: ExportConfig = field(default_factory=ExportConfig)


def with_samples(settings: dict[str, Any]) -> dict[str, Any]:
    """The same mapping, in which each path to a bundled sample now leads to its file."""
    for key, value in settings.items():
        if isinstance(value, dict):
            with_samples(value)
        elif isinstance(value, str) and value.startswith(_SAMPLE):
            settings[key] = str(files("seqtool.conf") / "samples" / value.removeprefix(_SAMPLE))
    return settings

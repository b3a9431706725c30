"""The dataclass schemas of conf/. Below the command line, code sees only these.

Each setting declares which commands use it and what it binds, or takes both from its section.
The docstring below a setting is what `--help` and the manual say of it: run `make reference` after
a change. Where None stands for another value, the docstring ends with "Default:" and that value.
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
    path: str | None = None
    """A Hub id, folder, checkpoint or GGUF file. `model=` sets it. Default:
    `HuggingFaceTB/SmolLM2-135M`."""
    revision: str | None = None
    """A branch, tag or commit on the Hub."""
    tokenizer: str | None = None
    """The Hub id or folder of a tokenizer. Default: the model's."""
    adapter: str | None = None
    """A peft adapter or LoRA checkpoint. `none` ignores an adapter beside the weights."""
    chat_template: str | None = None
    """A Jinja file, or the template itself. A base model needs one for chats. Default: the
    tokenizer's."""
    trust_remote_code: bool = False
    """Lets the model run its own Python code."""
    hub_kernels: bool = setting(False, used_by=_WITH_WEIGHTS, binds=Binds.WORK)
    """Lets a quantised model download kernels from the Hub."""
    init: str | None = one_of(None, "random", binds=Binds.WORK)
    """`random` draws untrained weights from `seed`."""
    config: dict[str, Any] = setting({}, binds=Binds.WORK)
    """With `model.init=random`, replaces values of `config.json`, as in
    `model.config.hidden_size=64`. Nested names take dots."""
    quantize: str | None = one_of(
        None, *QUANTISATIONS, "none", used_by=_WITH_WEIGHTS, binds=Binds.WORK
    )
    """`nf4` or `int8` quantises the weights on loading. Default: the adapter's, or `none`."""


@section(EVAL | SCORE | TRAIN)
@dataclass
class ReferenceConfig(ModelConfig):
    precision: str | None = one_of(None, *PRECISIONS)
    """The reference's precision, with the values of `precision.name`. Default: the model's."""


@section(_WITH_WEIGHTS)
@dataclass
class PrecisionConfig:
    name: str = one_of(*PRECISIONS)
    """`fp32`, `bf16` or `fp16`. `amp_bf16` and `amp_fp16` keep fp32 weights and compute under
    autocast. `auto` is bf16 on a CUDA card that has it, if that does not spoil the model's scores,
    and otherwise fp32."""


@section(_WITH_WEIGHTS)
@dataclass
class ChunkConfig:
    size: int | None = at_least(1, None)
    """How many tokens' logits are computed at once. Fewer take less memory. Default: 1,024, or
    4,096 on CUDA."""


@section()
@dataclass
class ParallelConfig:
    sp_degree: int = at_least(1, 1)
    """How many ranks share each sequence."""
    shard_weights: bool = setting(False, used_by=_WITH_WEIGHTS)
    """Divides the weights among the ranks, with FSDP. `parallel=fsdp` sets it."""
    timeout: int = at_least(1, 600)
    """How many seconds a rank waits for the others' batch or step."""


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
    """The column that identifies each record in the output."""
    weight: str | None = setting(None, used_by=CHECK | TRAIN)
    """The column of the records' weights. `none` ignores them."""
    action_log_probs: str | None = None


@section(binds=Binds.TOKENS)
@dataclass
class DataConfig:
    # Reading
    path: str | None = setting(None, binds=Binds.NOTHING)
    """A file, folder, glob, `hf:<id>`, or `-` for standard input. `+data=` sets it."""
    name: str | None = setting(None, binds=Binds.NOTHING)
    """The data set's name in results. Default: from the path."""
    sets: dict[str, Any] = setting({}, binds=Binds.NOTHING)
    """Several data sets, each with a path or its own `data` keys, as in
    `data.sets.web=c4.jsonl`."""
    limit: int | None = at_least(1, None, binds=Binds.ROWS)
    """Reads only this many records from the start of each data set or task."""
    format: str = one_of(
        "auto", "jsonl", "json", "text", "csv", "tsv", "parquet", "arrow", "shards", "harmony"
    )
    """`jsonl`, `json`, `text`, `csv`, `tsv`, `parquet`, `arrow`, `shards` (WebDataset), or
    `harmony` for texts that are Harmony chats. `auto` goes by the extension."""
    split_on: str | None = one_of(None, "line", "blank_line", binds=Binds.ROWS)
    """Splits a text file into records at each `line` or `blank_line`."""
    encoding: str | None = setting(None, binds=Binds.ROWS)
    """The text's encoding, such as `cp1252`. Default: UTF-8."""
    delimiter: str | None = setting(None, binds=Binds.ROWS)
    """The character between a CSV file's cells. Default: detected."""
    header: list[str] | None = setting(None, binds=Binds.ROWS)
    """The column names of a table without a header row."""
    config: str | None = setting(None, binds=Binds.ROWS)
    """A Hub data set's config."""
    split: str | None = setting(None, binds=Binds.ROWS)
    """The split to read, such as `test`."""
    revision: str | None = setting(None, binds=Binds.ROWS)
    """A Hub data set's branch, tag or commit."""
    streaming: bool = setting(True, binds=Binds.NOTHING)
    """Streams a Hub data set. `false` downloads all of it first."""
    max_record_bytes: int = at_least(1, 32 * 2**20, binds=Binds.NOTHING)
    """A record with more bytes than this, once unpacked, is bad."""
    on_error: str = one_of("error", "skip", used_by=_WITH_WEIGHTS, binds=Binds.NOTHING)
    """`error` stops at a bad record. `skip` counts it and goes on."""

    # Records
    columns: Columns = field(default_factory=Columns)
    """Names your column for a standard key, as in `data.columns.text=body`. The keys are `text`,
    `prompt`, `completion`, `completions`, `label`, `chosen`, `rejected`, `messages`, `system`,
    `tools`, `images`, `input_ids`, `loss_mask` and `action_log_probs`. For `label`, `none` ignores
    the column."""
    group_by: str | None = setting(None, used_by=_WITH_WEIGHTS, binds=Binds.FILES)
    """Breaks the result down by this column. Groups after the first 1,000 are pooled."""
    append_eos: bool | None = setting(None, used_by=_WITH_RECORDS)
    """Ends texts and completions with EOS. Default: only in training."""
    add_space: bool = setting(False, used_by=_WITH_RECORDS)
    """Inserts a space where a completion runs into its prompt."""
    max_length: int | None = at_least(2, None)
    """The most tokens in one sequence. Default: the model's context."""
    truncate: str | None = one_of(None, "left", "right", "error", used_by=_WITH_RECORDS)
    """Cuts a longer record on the `left`, which drops its oldest context, or on the `right`.
    `error` makes it a bad record. Plain text gets windows instead, unless you ask for a cut.
    Default: `right` in training, else `left`."""

    # Chats
    turns: str = one_of("auto", "all", "last", "each", used_by=_WITH_RECORDS)
    """Which replies of a chat are targets: `all`, the `last`, or `each` in a render of its own.
    `auto` is `all`, unless training would then lose a reply's reasoning."""
    channels: list[str] | None = setting(None, used_by=_WITH_RECORDS)
    """The Harmony channels that are targets, such as `[final]`. Default: all."""
    template_args: dict[str, Any] = field(default_factory=dict)
    """Variables for the chat template, as in `+data.template_args.enable_thinking=false`."""
    template_date: str = "2025-01-01"
    """The date that a chat template sees as today, so that runs repeat."""
    max_image_pixels: int = at_least(1, 50_000_000, used_by=_WITH_RECORDS)
    """An image with more pixels than this makes its record bad."""

    # Token rows
    mask_left: int | None = at_least(0, None, used_by=_WITH_RECORDS)
    """Masks a token row up to and including the last occurrence of this id."""
    mask_token: int | None = at_least(0, None, used_by=_WITH_RECORDS)
    """Masks every occurrence of this id in a token row."""
    squash: bool = setting(False, used_by=_WITH_RECORDS)
    """Deletes the separators that `data.mask_left` names."""

    # Its fingerprint binds a rerun, as a file's does.
    text: str | None = setting(None, used_by=_WITH_RECORDS, binds=Binds.NOTHING)
    """One document, typed in place of a path and read exactly as typed."""

    cache: str | None = setting(None, binds=Binds.NOTHING)
    """A folder of tokenised data that runs share. Default: the run's or sweep's `tokens/`."""

    join_by: list[str] | None = setting(None, used_by=_WITH_RECORDS, binds=Binds.ROWS)
    """Consecutive rows that agree in these columns are the words of one text. `none` keeps words
    apart."""

    @property
    def joins_words(self) -> bool:
        return self.join_by not in (None, [], ["none"])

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

    include: list[str] = setting([], binds=Binds.NOTHING)
    """Presets or YAML files to start from, whose values replace these defaults. `task=` sets it."""
    name: str | None = setting(None, binds=Binds.NOTHING)
    """The task's name in results. Default: the preset's or file's."""
    data: dict[str, Any] = setting({}, binds=Binds.NOTHING)
    """The items' source, as `data` keys such as `path` and `split`."""
    configs: list[str] | None = setting(None, binds=Binds.NOTHING)
    """Several configs of a Hub data set, read in turn."""

    description: str | None = None
    """Text, a template or a column that precedes the shots. In a chat it is the system message."""
    prompt: str | None = None
    """The column or template of the question."""
    choices: Any = None
    """A column or template that gives a list, or several columns, as in `[A,B,C,D]`."""
    answer: str | None = None
    """The column or template of the right choice."""
    target: str | None = None
    """A column or template to score instead of the choices, which then end the prompt."""

    answer_is: str | None = one_of(None, "index", "number", "letter", "text")
    """Whether the answer is an `index` (from 0), a `number` (from 1), a `letter` or the choice's
    `text`. Default: detected."""
    delimiter: str | None = None
    """The text between a prompt and a choice. Default: a space."""
    chat: bool | None = None
    """Uses the model's chat template. Default: `false`."""
    bos: bool | None = None
    """Starts each item with BOS. Default: as the tokenizer does."""
    mutual_info: bool | None = None
    """Adds `acc_mutual_info`, which subtracts each choice's log-prob after an empty prompt.
    Default: `false`."""

    shots: int | None = at_least(0, None)
    """How many solved examples precede each item. Default: `0`."""
    shot_order: str | None = one_of(None, "fixed", "fresh")
    """`fixed` gives all items the same first shots. `fresh` samples shots for each item, and holds
    all candidates in memory. Default: `fixed`."""
    # The file's content binds a rerun, and its path does not.
    shot_data: str | None = setting(None, binds=Binds.NOTHING)
    """A file to take the shots from."""
    shot_split: str | None = setting(None, binds=Binds.NOTHING)
    """A split to take the shots from."""
    shots_by: str | None = None
    """A column, such as `subject`, in which an item and its shots must agree."""
    shot_delimiter: str | None = None
    """The text before a shot's answer. Default: `task.delimiter`."""
    spare_shot: bool | None = None
    """Samples one shot more than is used, as lm-eval sometimes does. Default: `false`."""


_BOS_SPELLINGS = {"true": "always", "false": "never", "none": "never"}


@section(_WITH_RECORDS)
@dataclass
class ProtocolConfig:
    name: str = "default"
    """Only a label. `protocol=` sets all of these keys, and `llama_cpp` has a window of 512."""
    window: int | None = at_least(1, None)
    """How many tokens the model sees at once. Default: the model's context, at most 4,096 if
    `sliding`."""
    stride: int | None = at_least(1, None)
    """How many tokens are new in each window after the first. Fewer give more context, and take
    longer. Default: as many as fit."""
    bos: str = one_of("auto", "always", "never", "tokenizer", "prefix")
    """Where start tokens go. `auto` starts each document with one, `always` each window, and
    `never` none. `tokenizer` takes what the tokenizer adds, and `prefix` puts a start token before
    that. If the tokenizer adds BOS, later `sliding` and `chunks` windows repeat it, unless this is
    `never`."""
    layout: str = one_of("sliding", "rolling", "strided", "chunks")
    """How windows are placed: `sliding`, `rolling` (lm-eval), `strided` (transformers' guide) or
    `chunks` (llama.cpp)."""
    join: str | None = None
    """Joins all rows into one document, with this separator."""
    words: str = one_of("split", "regex")
    """Counts words by `str.split` (`split`) or as lm-eval does (`regex`)."""

    def __post_init__(self) -> None:
        self.bos = _BOS_SPELLINGS.get(str(self.bos).lower(), self.bos)


@section()
@dataclass
class CollatorConfig:
    name: str = one_of(
        "auto", "packed", "training", "padded", "preference", "serving", "vlm", "regions"
    )
    """The batches' layout: `packed`, `training`, `padded`, `preference`, `serving`, `vlm` or
    `regions`. `auto` packs where the model allows."""
    max_tokens: int | None = at_least(1, None)
    """The most tokens in a batch, halved when memory runs out. Default: by a GPU's memory; on a CPU
    1,024, or 512 in training."""
    _target_: str | None = setting(None, used_by=CHECK)
    """Your own collate function or class, such as `my_module.collate`."""
    args: dict[str, Any] = setting({}, used_by=CHECK)
    """Keyword arguments for that class."""

    # Region captions
    regions: str = one_of("pad", "min", used_by=CHECK)
    """`pad` keeps all of an image's regions. `min` keeps only as many as every image in the batch
    has."""
    virtual_bos: bool = setting(False, used_by=CHECK)
    """Region captions get no start token, and labels begin with -100."""
    batch_size: int = at_least(1, 8, used_by=CHECK)
    """The images in a batch of region captions."""


@section(CHECK)
@dataclass
class CheckConfig:
    purpose: str = one_of("train", "eval")
    """Whether to build the batches that `train` would, or with `eval` those of eval-ppl. The
    defaults of `data.append_eos` and `data.truncate` follow it."""
    ignore: list[str] = setting([], used_by=CHECK | TRAIN)
    """The names of rules to switch off."""
    fatal: list[str] = setting([], used_by=CHECK | TRAIN)
    """Warnings that count as errors."""
    batches: int = at_least(0, 1)
    """How many batches of each data set to show."""
    rows: list[int] = field(default_factory=list)
    """Records to show in full instead, as in `[3,17]`."""
    write_clean: bool = False
    """Writes the records that pass to `clean.jsonl`."""


@section(SCORE, Binds.WORK)
@dataclass
class ScoreConfig:
    temperature: float = positive(1.0, used_by=EVAL | SCORE)
    """Divides the logits before the softmax."""
    top_k: int = at_least(0, 0)
    """Adds this many of the likeliest tokens at each target."""
    entropy: bool = False
    """Adds the entropy at each target, in nats."""
    offsets: bool = setting(False, binds=Binds.FILES)
    """Adds each target's text and its span in characters."""
    hidden_states: bool = False
    """Writes the features for training an EAGLE-3 draft model."""
    layers: list[int] | None = None
    """The three layers whose outputs those features hold, counted from 0. Default: 1, L//2-1 and
    L-4, of L layers."""


@section()
@dataclass
class OutputConfig:
    dir: str | None = setting(None, used_by=ANY_COMMAND)
    """The folder that the run writes to. Default: `outputs/<date>/<time>`, or
    `multirun/<date>/<time>`."""
    overwrite: bool = setting(False, used_by=_WITH_WEIGHTS | EXPORT)
    """Starts over, and replaces the run in that folder."""
    keep: list[str] = setting([], used_by=EVAL | SCORE | TASKS, binds=Binds.FILES)
    """Columns of the data to copy to the output, such as `[source,year]`."""
    table: str | None = one_of(None, "csv", "parquet", used_by=SCORE, binds=Binds.FILES)
    """Also writes the scores as a `csv` or `parquet` table."""
    unit: str | None = one_of(None, "record", "token", "word", used_by=SCORE, binds=Binds.FILES)
    """Whether each row of the table is a `record`, a `token` or a `word`. Set alone, it writes a
    CSV file. Default: `record`."""
    omit_tokens: bool = setting(False, used_by=SCORE, binds=Binds.FILES)
    """Leaves the per-token lists out of `scores.jsonl`."""
    as_reference: bool = setting(False, used_by=EVAL | SCORE)
    """Stores whole distributions, for a later `reference=<output.dir>`."""


@section(EVAL | TRAIN, Binds.FILES)
@dataclass
class IntervalConfig:
    """open_lm's two percentile bootstraps. The default interval has no settings."""

    sequences: bool = False
    """Adds open_lm's bootstrap interval over windows."""
    tokens: bool = False
    """Adds open_lm's bootstrap interval over tokens."""
    iterations: int = at_least(100, 1000)
    """The number of resamples."""
    max_population: int = at_least(100, 100_000)
    """The most values that are kept to resample from."""


@section(EVAL | TASKS | TRAIN)
@dataclass
class LoggerConfig:
    wandb: bool = False
    """Logs to Weights & Biases."""
    tensorboard: bool = False
    """Logs to TensorBoard."""
    name: str | None = None
    """Runs with the same name form one curve."""
    dir: str | None = None
    """Where the trackers write. One TensorBoard curve needs one folder. Default: `output.dir`."""
    project: str | None = None
    """The wandb project. Default: `WANDB_PROJECT`, or `seqtool`."""
    step: int | None = at_least(0, None, used_by=EVAL | TASKS)
    """The step at which the evaluated model lies on the curve. Default: the checkpoint's."""
    epoch: float | None = at_least(0, None, used_by=EVAL | TASKS)
    """The model's epoch. If you set it and no step, it is the x axis. Default: the checkpoint's."""
    train_tokens: int | None = at_least(0, None, used_by=EVAL | TASKS, binds=Binds.FILES)
    """The tokens that the model was trained on. If you set only this, it is the x axis. Default:
    the checkpoint's."""


@section(TRAIN)
@dataclass
class ObjectiveConfig:
    name: str = setting("sft", used_by=CHECK | TRAIN)
    """The loss: `sft`, `dpo`, `simpo`, `grpo` or `distill`."""
    beta: float | None = at_least(0, None)
    """Scales the rewards of DPO and SimPO, or GRPO's KL penalty. Default: DPO 0.1, SimPO 2, GRPO
    0."""
    reference_scores: str | None = None
    """An output folder of score-logprobs, used instead of a reference model."""
    sft_weight: float = at_least(0, 0.0)
    """Adds this multiple of the SFT loss."""
    temperature: float = positive(1.0)
    """The sampler's temperature in GRPO, or both models' in distillation, whose loss is not
    multiplied by its square."""

    loss: str = one_of("sigmoid", "ipo", used_by=CHECK | TRAIN)
    """DPO's loss: `sigmoid` or `ipo`."""
    gamma: float = at_least(0, 0.5)
    """The margin by which SimPO wants the chosen side's reward to lead."""
    reverse: bool = False
    """Distillation minimises KL(model ‖ teacher) instead of KL(teacher ‖ model)."""

    # GRPO
    reduction: str = one_of("dapo", "grpo", "dr_grpo")
    """GRPO averages over all tokens (`dapo`), within each completion first (`grpo`), or over a
    fixed length (`dr_grpo`)."""
    max_completion_length: int = at_least(1, 512)
    """The fixed length that `dr_grpo` divides by. It truncates nothing."""
    ratio: str = one_of("token", "sequence")
    """GRPO's probability ratio is per `token`, or per `sequence` as in GSPO."""
    clip_low: float = at_least(0, 0.2)
    """GRPO clips the ratio at 1 minus this."""
    clip_high: float = at_least(0, 0.2)
    """GRPO clips the ratio at 1 plus this."""
    reward_column: str | None = setting(None, used_by=CHECK | TRAIN)
    """Reads GRPO's rewards from this column, and ignores any advantages."""
    group_column: str | None = setting(None, used_by=CHECK | TRAIN)
    """Groups GRPO's completions by this column. Default: by prompt."""
    scale_rewards: bool = True
    """GRPO divides advantages by their group's standard deviation."""

    _target_: str | None = setting(None, used_by=CHECK | TRAIN)
    """Your own subclass of `seqtool.Objective`, as `module.Class`."""
    args: dict[str, Any] = setting({}, used_by=CHECK | TRAIN)
    """Keyword arguments for that class."""


@section(TRAIN, Binds.WORK)
@dataclass
class LoraConfig:
    rank: int | None = at_least(1, None)
    """Trains a LoRA adapter of this rank instead of all weights."""
    alpha: float | None = positive(None)
    """The adapter's update is scaled by alpha / rank. Default: twice the rank."""
    dropout: float = at_least(0, 0.0)
    """Dropout on the adapter's input. Of the built-in objectives, only SFT uses it."""
    modules: list[str] | None = None
    """The layers to adapt, such as `[q_proj,v_proj]`. It may name experts' stacked weights.
    Default: all linear layers but the head."""


@section(TRAIN, Binds.WORK)
@dataclass
class TrainConfig:
    epochs: int = at_least(1, 1, used_by=CHECK | TRAIN)
    """The number of passes over the data."""
    steps: int | None = at_least(1, None, used_by=CHECK | TRAIN)
    """Runs this many steps instead, repeating the data as needed."""
    batch_size: int = at_least(1, 8, used_by=CHECK | TRAIN)
    """The examples, pairs or records in a step, over all ranks."""
    shuffle: bool = setting(True, used_by=CHECK | TRAIN)
    """Shuffles each epoch."""

    optimizer: str = one_of("adamw", "sgd")
    """`adamw`, or `sgd` without momentum."""
    lr: float | None = at_least(0, None)
    """The peak learning rate. Default: 2e-5, or 1e-6 for DPO, SimPO and GRPO; tenfold with LoRA."""
    betas: list[float] = field(default_factory=lambda: [0.9, 0.999])
    """AdamW's betas."""
    weight_decay: float = at_least(0, 0.0)
    """Weight decay, which spares biases and norms."""
    warmup_steps: int = at_least(0, 0)
    """Steps of linear warm-up."""
    schedule: str = one_of("linear", "cosine", "constant", "wsd")
    """The rate after the warm-up: a `linear` or `cosine` decay, `constant`, or `wsd`, which is
    constant until a final linear decay."""
    max_grad_norm: float | None = positive(1.0)
    """Clips the gradient to this norm. `null` turns that off."""
    # A rerun must repeat the resolved weight, which train adds to the run's identity.
    router_loss: float | None = at_least(0, None, binds=Binds.NOTHING)
    """The weight of a mixture of experts' balancing loss. Default: the config's
    `router_aux_loss_coef` under `output_router_logits` or `model.init=random`, else 0."""

    lora: LoraConfig = field(default_factory=LoraConfig)
    activation_checkpointing: bool = setting(False, binds=Binds.NOTHING)
    """Saves memory by recomputing layers in the backward pass."""

    valid: dict[str, Any] = setting({}, binds=Binds.NOTHING)
    """Validation sets, each with a path or its own `data` keys, as in
    `train.valid.dev=dev.jsonl`."""
    valid_every: int = at_least(1, 100, binds=Binds.NOTHING)
    """Steps between validations. Step 0 and the last are always validated."""
    save_every: int | None = at_least(1, None, binds=Binds.NOTHING)
    """Steps between checkpoints. Default: the stored run's, or 500."""
    keep_checkpoints: int | str | None = at_least(1, None, or_word="all", binds=Binds.NOTHING)
    """How many of the newest checkpoints to keep, or `all`. Default: the stored run's, or 2."""

    freeze: list[str] | None = None
    """Modules or weights that do not learn, by whole parts of their dotted names, such as
    `[visual,layers.0]`."""
    valid_tasks: list[str] = setting([], binds=Binds.NOTHING)
    """Benchmarks to validate on, as presets or YAML files."""
    keep_best: str | None = setting(None, binds=Binds.NOTHING)
    """Also keeps the best checkpoint by this validation figure, such as `dev/loss`. `true` takes
    the objective's loss. A prefix `max:` or `min:` gives the direction. Default: the stored run's,
    or none."""
    keep_resumable: int | None = at_least(1, None, binds=Binds.NOTHING)
    """How many of the newest checkpoints keep the optimiser's state. Default: all."""

    tokens: int | None = at_least(1, None, used_by=CHECK | TRAIN)
    """Trains on this many target tokens, instead of epochs."""
    # A rerun must repeat the shares as fractions of their sum, which train adds to its identity.
    mix: dict[str, Any] = setting({}, used_by=CHECK | TRAIN, binds=Binds.NOTHING)
    """Each data set's share of the target tokens, as in `train.mix.web=0.7`."""

    decay_steps: int | None = at_least(1, None)
    """The length of `wsd`'s decay. Default: a fifth of the steps."""
    min_lr: float = at_least(0, 0.0)
    """The rate that a decay heads for."""
    samples: int = at_least(0, 0, binds=Binds.NOTHING)
    """How many validation prompts the model answers before and after training."""


@section(EXPORT)
@dataclass
class ExportConfig:
    merge: bool = False
    """Merges an adapter into its base, for plain transformers."""
    dtype: str = one_of("fp32", "bf16", "fp16")
    """The weights' type: `fp32`, `bf16` or `fp16`."""


@section()
@dataclass
class Config:
    model: ModelConfig = field(default_factory=ModelConfig)
    reference: ReferenceConfig = field(default_factory=ReferenceConfig)
    """A second model, to compare with or train against. It has the same keys as `model`, and
    `reference=` sets its path."""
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
    """Seeds training, random weights and the bootstraps."""
    device: str = setting("auto", used_by=_WITH_WEIGHTS)
    """Where the model runs, such as `cuda:1`. `auto` tries CUDA, then Apple's `mps` for a single
    process, then `cpu`."""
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

"""Group relative policy optimisation (Shao et al., 2024) on completions that are given.

With `q` the ratio of the model's probability to the sampler's and `A` the completion's advantage,
a token's loss is `-min(q A, clip(q) A)`, plus `objective.beta` times an estimate of the KL to the
reference. The formulas and their defaults are TRL's.

That estimate is `q (exp(d) - d - 1)`, where `d` is the reference's log-prob minus the model's, and
`q` is the token's own ratio even under `objective.ratio=sequence`. A group of equal rewards has
advantages of 0, but still counts in the loss's divisor.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

from seqtool.config import ObjectiveConfig
from seqtool.data.columns import lookup, opened
from seqtool.errors import BadRecord, DataError, counted
from seqtool.figures import OBJECTIVE_FIGURES
from seqtool.training.objectives import BuiltIn, PartInfo, Step, StoredItems, Targets
from seqtool.types import EncodedRecord, Ints

if TYPE_CHECKING:
    from seqtool.training.objectives import Sums

_REWARDS = ("rewards", "reward")
_ADVANTAGES = ("advantages", "advantage")
_LEAST_DEVIATION = 1e-4
# A sampled token's log-prob lies in this range. Lower, its ratio could overflow fp32.
_SAMPLED_RANGE = (-80, 0.01)
_MOST_GROUPS = 2**24  # A group's number is stored in float32, which is exact up to here.


class _Masked(NamedTuple):
    """Masked is a completion without targets, whose reward still counts in its group."""

    dataset: str
    reward: float
    key: int | None  # its group's, or None if its prompt can only be found by its tokens
    tokens: Ints | None


class GRPO(BuiltIn):
    keys: Sequence[str] = (
        "beta",
        "temperature",
        "reduction",
        "max_completion_length",
        "ratio",
        "clip_low",
        "clip_high",
        "reward_column",
        "group_column",
        "scale_rewards",
    )
    shapes = ("group", "rollout", "completion", "chat", "tokens")
    unit = "part"
    noun = "record"
    compares_records = True
    column_defaults = MappingProxyType(dict.fromkeys(("reward", "group", "sampler"), np.nan))
    default_lr = 1e-6
    dropout = False  # The sampler ran without it, so it would be noise in every ratio.
    figures = OBJECTIVE_FIGURES["grpo"]

    def __init__(self, config: ObjectiveConfig) -> None:
        super().__init__(config)
        # A column that is named for the rewards is used even if the records have advantages.
        self._reward_keys = (config.reward_column,) if config.reward_column else _REWARDS
        self._advantage_keys = () if config.reward_column else _ADVANTAGES
        self.reads: tuple[str, ...] = (
            *self._reward_keys,
            *self._advantage_keys,
            "action_log_probs",
        )
        if config.group_column:
            self.reads += (config.group_column,)
        self._groups: dict[int, int] = {}  # a prompt's hash -> its group's number
        self._prompt_lengths: set[int] = set()  # of the prompts that are known by their ids
        self._masked: list[_Masked] = []
        # For each group of chats that have several scored turns, the hashes of their first turns.
        self._first_turns: dict[tuple[str, int], list[int]] = defaultdict(list)
        self.temperature = config.temperature
        self.reference = "tokens" if self.beta else None
        if config.reduction != "dr_grpo":
            self.keys = [key for key in self.keys if key != "max_completion_length"]

    def columns(self, part: PartInfo) -> Mapping[str, ArrayLike]:
        rewards = _per_completion(part, self._reward_keys)
        advantages = _per_completion(part, self._advantage_keys)
        columns: dict[str, ArrayLike] = {"advantage": np.nan}
        if rewards is not None:
            columns["reward"] = rewards[part.index]
            if advantages is None and part.count > 1:
                advantages = self._advantages(rewards)
        if advantages is not None:
            columns["advantage"] = advantages[part.index]
        elif rewards is None:
            named = self.config.reward_column
            names = repr(named) if named else "'rewards' or 'advantages'"
            raise BadRecord(
                f"objective=grpo needs {names}, one for each completion. If another column has "
                "the rewards, name it with objective.reward_column"
            )
        elif len(part.target_ids):  # Its advantage waits for the other records of its group.
            columns["group"] = self._group_of(part)
        if part.sampler_logprobs is not None:
            _check_sampled(part.sampler_logprobs)
            columns["sampler"] = part.sampler_logprobs
        elif lookup(part.record, "action_log_probs") is not None:
            raise BadRecord(
                "'action_log_probs' needs the ids that were sampled: 'input_ids' with an "
                "'action_mask', or 'prompt_ids' with 'completion_ids'"
            )
        return columns

    def _group_key(self, part: PartInfo) -> int | None:
        """Hash the group's name or prompt. Return None if the prompt cannot be told."""
        column = self.config.group_column
        prompt = lookup(part.record, "prompt")
        completion = lookup(part.record, "completion")
        if column is not None:
            name = lookup(part.record, column)
            if name in (None, ""):
                raise BadRecord(f"objective.group_column names {column!r}, which it lacks")
            return _hash(ascii(name).encode())
        if isinstance(prompt, str) and isinstance(completion, str):
            # Not the ids, as the last of them can merge with the completion.
            return _hash(ascii(prompt).encode())
        if part.prompt_ids is None:
            return None
        self._prompt_lengths.add(len(part.prompt_ids))
        return _hash(part.prompt_ids.tobytes())

    def _group_of(self, part: PartInfo) -> int:
        key = self._group_key(part)
        if key is None:
            raise BadRecord(
                "its reward must be compared with others for the same prompt, but its prompt "
                "cannot be told from its tokens. Name its group with objective.group_column, or "
                "give it an 'advantage'"
            )
        number = self._groups.setdefault(key, len(self._groups))
        if number > _MOST_GROUPS:
            raise BadRecord(f"there are over {_MOST_GROUPS:,} groups. Write each as one record")
        return number

    def note_record(self, dataset: str, record: EncodedRecord, first: PartInfo) -> None:
        if not any(part.num_targets for part in record.parts):
            self._note_masked(dataset, record, first)
        elif record.shape == "chat" and self.config.group_column is None:
            self._note_first_turn(dataset, record)

    def _note_first_turn(self, dataset: str, record: EncodedRecord) -> None:
        """If a chat has several scored turns, keep its first for `_refuse_shared_history`."""
        example = next(example for example in record.examples() if example.num_targets)
        group = (example.columns or {}).get("group")
        stops = np.flatnonzero(example.targets & np.isin(example.tokens, record.stop_ids))
        if group is None or not len(stops):
            return
        end = stops[0] + 1
        if record.parts[0].by_reply or example.targets[end:].any():
            first_turn = _hash(example.tokens[:end].tobytes())
            self._first_turns[dataset, int(group[0])].append(first_turn)

    def _note_masked(self, dataset: str, record: EncodedRecord, first: PartInfo) -> None:
        """Trainers mask a rollout that ran too long or failed, and keep its reward in the group."""
        if any(part.kept is not None for part in record.parts):
            return  # The length limit took its targets, which the user did not ask for.
        rewards = _per_completion(first, self._reward_keys)
        advantages = _per_completion(first, self._advantage_keys)
        if rewards is None and advantages is None:
            return
        if rewards is not None and advantages is None and first.count == 1:
            key = self._group_key(first)
            tokens = next(record.examples()).tokens if key is None else None
            self._masked.append(_Masked(dataset, rewards[0], key, tokens))
        if record.flags.pop("no-targets", None):
            record.flags["masked-rollout"] = "none of its tokens is a target"

    def _masked_rewards(self) -> dict[tuple[str, int], list[float]]:
        """Return the rewards of the masked completions, by data set and group."""
        rewards = defaultdict(list)
        longest_first = sorted(self._prompt_lengths, reverse=True)
        for dataset, reward, key, tokens in self._masked:
            if tokens is not None:
                key = self._known_prompt(tokens, longest_first)
            if key is not None and key in self._groups:
                rewards[dataset, self._groups[key]].append(reward)
        return rewards

    def _known_prompt(self, tokens: Ints, lengths: Sequence[int]) -> int | None:
        """Return the key of the first group whose prompt is `tokens` cut at one of `lengths`."""
        for length in lengths:
            key = _hash(tokens[:length].tobytes())
            if key in self._groups:
                return key
        return None

    def _advantages(self, rewards: NDArray[Any]) -> NDArray[Any]:
        """Centre one group's rewards, and scale them under `objective.scale_rewards`."""
        if rewards.min() == rewards.max():  # Their mean may differ from them by rounding.
            return np.zeros_like(rewards)
        deviation = 1.0
        if self.config.scale_rewards:
            deviation = rewards.std(ddof=1) + _LEAST_DEVIATION
        advantages: NDArray[Any] = (rewards - rewards.mean()) / deviation
        return advantages

    def complete(self, data: StoredItems) -> tuple[dict[str, int], str]:
        """Records of one completion each get their advantages, now that their groups are whole."""
        self._refuse_shared_history()
        advantages = data.column("advantage")
        groups = 0
        without_signal = 0  # the groups whose advantages are all 0
        lone = 0  # the groups of one completion
        by_prompt: dict[tuple[str, int], list[slice]] = defaultdict(list)
        for item in range(len(data)):
            targets = data.targets_of(item)
            if np.isnan(advantages[targets.start]):
                group = int(data.column("group")[targets.start])
                by_prompt[data.origin(item)[0], group].append(targets)
            else:
                groups += 1
                if not advantages[targets].any():
                    without_signal += 1
        masked = self._masked_rewards()
        for key, members in by_prompt.items():
            rewards = data.column("reward")[[targets.start for targets in members]]
            # Stored rewards are float32, so the others are rounded alike to stay equal to them.
            rewards = np.append(rewards, np.array(masked.get(key, []), np.float32))
            group_advantages = self._advantages(rewards.astype(np.float64))
            # The masked completions come last, and have no targets to take an advantage.
            for targets, advantage in zip(members, group_advantages, strict=False):
                advantages[targets] = advantage
            groups += 1
            if not group_advantages.any():
                without_signal += 1
            if len(rewards) == 1:
                lone += 1
        if lone == groups:
            raise DataError(
                "No two completions are in one group, so every advantage is 0 and nothing would be "
                "learnt. Name the column that groups them with objective.group_column, or give "
                "each an 'advantage'."
            )

        counts = {"groups": groups, "equal_reward_groups": without_signal}
        if data.has_column("sampler"):
            counts["missing_logprobs"] = int(np.isnan(data.column("sampler")).sum())
        return counts, _equal_rewards_warning(groups, without_signal, lone)

    def _refuse_shared_history(self) -> None:
        """A first reply that is the same throughout its group was given, and not sampled."""
        groups = [turns for turns in self._first_turns.values() if len(turns) > 1]
        alike = sum(len(set(turns)) == 1 for turns in groups)
        if 2 * alike > len(groups):
            raise DataError(
                f"In {alike:,} of {counted(len(groups), 'group')} of chats with several replies, "
                "the first reply is the same in every chat, so it may not have been sampled. If "
                "only the last reply was, set data.turns=last. If all were, name the column that "
                "groups the chats with objective.group_column."
            )

    def fixed_figures(self, data: StoredItems) -> Sequence[str]:
        """Without a sampler's log-probs every ratio is 1, so the loss is the mean advantage."""
        if data.has_column("sampler"):
            return ["reward"]
        return ["reward", "loss", "ratio", "clip_share"]

    def loss(self, targets: Targets) -> Sums:
        config = self.config
        columns = targets.columns
        logprobs = targets.logprobs
        # Every tensor here is [N]. `lengths` has the length of each target's completion.
        lengths = targets.unit_sums(logprobs.new_ones(len(logprobs)))[targets.units]
        # Where the sampler gave no log-prob, the model's own stands in, so the ratio is 1.
        sampler = logprobs.detach().where(columns["sampler"].isnan(), columns["sampler"])
        log_ratio = logprobs - sampler
        ratio = log_ratio.exp()
        if config.ratio == "sequence":
            ratio = (targets.unit_sums(log_ratio)[targets.units] / lengths).exp()
        unclipped = ratio * columns["advantage"]
        clipped = ratio.clamp(1 - config.clip_low, 1 + config.clip_high) * columns["advantage"]
        losses = -unclipped.minimum(clipped)

        # Each target carries its completion's reward, so dividing by `lengths` counts it once.
        has_reward = ~columns["reward"].isnan()
        sums: dict[str, Any] = {
            "reward": ((columns["reward"] / lengths).nansum(), (has_reward / lengths).sum()),
            "clip_share": ((clipped < unclipped).sum(), len(logprobs)),
            "ratio": (ratio.sum(), len(logprobs)),
            "weighted_logprob": ((columns["advantage"] * logprobs).sum(), len(logprobs)),
        }
        if self.beta:
            gap = columns["reference_logprobs"] - logprobs
            # The sampler drew these tokens, so each KL term is weighted by its importance ratio.
            kl = (gap.expm1() - gap) * log_ratio.exp()
            losses = losses + self.beta * kl
            sums["kl"] = (kl.sum(), len(logprobs))
        if config.reduction == "grpo":
            losses = losses / lengths
        return {"loss": losses.sum(), **sums}

    def normaliser(self, step: Step) -> float:
        if self.config.reduction == "dapo":
            return step.num_targets
        if self.config.reduction == "dr_grpo":
            return step.num_units * self.config.max_completion_length
        return step.num_units


def _hash(content: bytes) -> int:
    return xxhash.xxh3_128_intdigest(content)


def _check_sampled(logprobs: NDArray[Any]) -> None:
    lowest, highest = _SAMPLED_RANGE
    wrong = logprobs[(logprobs < lowest) | (logprobs > highest)]
    if len(wrong):
        raise BadRecord(f"'action_log_probs' has {wrong[0]:g}, which no sampled token can have")


def _equal_rewards_warning(groups: int, without_signal: int, lone: int) -> str:
    if not without_signal:
        return ""
    warning = (
        f"In {without_signal:,} of {counted(groups, 'group')} all rewards are equal, so every "
        "advantage is 0."
    )
    if lone:
        warning += f" {lone:,} of them have one completion, as no other record has its prompt."
    return warning


def _per_completion(part: PartInfo, names: tuple[str, ...]) -> NDArray[Any] | None:
    """Read the record's number for each of its completions, under whichever of `names` it has."""
    cells = {}
    for name in names:
        cell = opened(lookup(part.record, name))
        if cell not in (None, ""):
            cells[name] = cell
    if not cells:
        return None
    if len(cells) > 1:
        raise BadRecord(f"it has both {' and '.join(map(repr, cells))}. Keep one")
    name, cell = cells.popitem()
    try:
        values = np.ravel(np.array(cell, np.float64))
    except (TypeError, ValueError, OverflowError):
        values = np.array([np.nan])
    # Columns are stored in float32. NaN fails this comparison too.
    if not (np.abs(values) <= np.finfo(np.float32).max).all():
        raise BadRecord(f"{name!r} must hold finite numbers, and is {cell!r:.60}")
    if len(values) != part.count:
        completions = counted(part.count, "completion")
        raise BadRecord(f"{name!r} has {counted(len(values), 'value')} for {completions}")
    return values


OBJECTIVE = GRPO

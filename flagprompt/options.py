"""Every option, declared once. The command line builds its flags from these classes."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from types import UnionType
from typing import Any, Literal, Self, Union, get_args, get_origin

from flagprompt.errors import FlagpromptError, unknown

DEFAULT_MODEL = "FacebookAI/roberta-base"
DEFAULT_GENERATOR = "google-t5/t5-base"  # of patterns
SEPARATORS = {"tab": "\t", "comma": ",", "semicolon": ";", "bar": "|", "none": "\uffff"}  # no text has the last
LAUNCHER_OPTIONS = frozenset({"model_parallel_size", "deepspeed_config", "rank_timeout"})

Precision = Literal["auto", "fp32", "bf16", "fp16", "int8"]
PeftName = Literal["lora", "ia3", "p-tuning"]
QuantizationName = Literal["nf4", "none"]
DeviceMapName = Literal["auto", "sequential"]
TrackerName = Literal["wandb", "mlflow"]
FormName = Literal["auto", "cloze", "instruction"]


def option(default: Any, help: str, **rules: Any) -> Any:
    """Declare an option as a dataclass field with its help text.

    The rules `above`, `least` and `most` bound a number. `flag` is its type on the command line, or False for no flag.
    """
    return field(default=default, metadata={"help": help, **rules})


@dataclass(frozen=True, kw_only=True)
class Options:
    """A group of options, each checked as it is set."""

    def __post_init__(self) -> None:
        for spec in fields(self):
            value, rules = getattr(self, spec.name), spec.metadata
            if get_origin(spec.type) is tuple:
                value = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
                object.__setattr__(self, spec.name, value)
            for kind in (spec.type, *(get_args(spec.type) if value is not None else ())):
                for item in value if get_origin(spec.type) is tuple else [value]:
                    if get_origin(kind) is Literal and item not in get_args(kind):
                        raise unknown(spec.name, item, get_args(kind))
            if value is not None and rules.keys() & {"above", "least"}:
                _check_number(spec.name, value, whole=int in (spec.type, *get_args(spec.type)), rules=dict(rules))
            if not _has_type(value, spec.type):
                raise FlagpromptError(f"{spec.name} must be {_in_words(spec.type)}, not {value!r}")

    def changed(self) -> dict[str, Any]:
        """The options that are not at their defaults."""
        return {
            spec.name: getattr(self, spec.name) for spec in fields(self) if getattr(self, spec.name) != spec.default
        }

    @classmethod
    def names(cls) -> frozenset[str]:
        return frozenset(spec.name for spec in fields(cls))

    @classmethod
    def given(cls, options: Any, keywords: Mapping[str, Any] | None = None) -> Self:
        """Merge a caller's options object, or None, with the keywords that belong to this class. Keywords win."""
        if options is not None and not isinstance(options, cls):
            raise FlagpromptError(f"expected {cls.__name__}(...), not {type(options).__name__}")
        own = {name: value for name, value in (keywords or {}).items() if name in cls.names()}
        return cls(**own) if options is None else replace(options, **own)

    @classmethod
    def picked(cls, values: Mapping[str, Any]) -> Self:
        """Build options from the values that belong to this class, ignoring the rest. None stands for the default."""
        return cls(**{name: value for name, value in values.items() if name in cls.names() and value is not None})


def _has_type(value: Any, kind: Any) -> bool:
    """NumPy's scalars count as Python's, a path as text, and a list as a tuple. True and False are no numbers."""
    origin, parts = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return any(_has_type(value, part) for part in parts)
    if origin is Literal:
        return value in parts
    if origin is tuple:
        return isinstance(value, tuple | list) and all(_has_type(each, parts[0]) for each in value)
    value = value.item() if getattr(value, "shape", None) == () else value
    wider: dict[Any, Any] = {int: Integral, float: Real, str: str | PathLike}
    return isinstance(value, wider.get(kind, origin or kind)) and (kind is bool or not isinstance(value, bool))


def _in_words(kind: Any) -> str:
    origin, parts = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return " or ".join(_in_words(part) for part in parts if part is not type(None))
    if origin is tuple:
        return f"a list, each item {_in_words(parts[0])}"
    words = {bool: "True or False", int: "a whole number", float: "a number", str: "text", Path: "a path"}
    return words.get(kind, "a mapping")


def _check_number(name: str, value: Any, whole: bool, rules: dict[str, Any]) -> None:
    if not _has_type(value, int if whole else float) or not math.isfinite(value):
        raise FlagpromptError(f"{name} must be a {'whole ' if whole else ''}number, not {value!r}")
    if value <= rules.get("above", -math.inf):
        raise FlagpromptError(f"{name} must be above {rules['above']}, not {value}")
    if value < rules.get("least", -math.inf):
        raise FlagpromptError(f"{name} must be at least {rules['least']}, not {value}")
    if value > rules.get("most", math.inf):
        raise FlagpromptError(f"{name} must be at most {rules['most']}, not {value}")


@dataclass(frozen=True, kw_only=True)
class FileOptions(Options):
    """Where a file keeps what the task needs, if not under the task's own names.

    Examples:
        >>> FileOptions(text_column=("subject", "body"), encoding="cp1252").text_column
        ('subject', 'body')
    """

    text_column: tuple[str, ...] = option(
        (), "Column with the text. Repeat it to join columns, or to name each of a task's fields in order."
    )
    label_column: str | None = option(None, "Column with the label.")
    sheet: str | None = option(None, "Sheet of a workbook, or key of a JSON file, with the rows.")
    encoding: str | None = option(None, "Encoding of a text file, such as cp1252. Default: detected.")
    separator: str | None = option(None, "What separates cells: comma, tab, semicolon, bar or none. Default: detected.")
    header_row: int | None = option(None, "Line or row of the header, or 0 for none. Default: detected.", least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.separator not in (None, *SEPARATORS) and not re.fullmatch(r'[^\w"\\\'\r\n]', str(self.separator)):
            raise unknown("separator", self.separator, [*SEPARATORS, "another mark"])
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError, UnicodeError:
            raise FlagpromptError(f"unknown encoding {self.encoding!r}; use a name such as utf-8 or cp1252") from None


@dataclass(frozen=True, kw_only=True)
class TaskOptions(Options):
    """What a task file would say, for rows that come without one.

    Examples:
        >>> TaskOptions(describe="ham=a normal message").descriptions
        {'ham': 'a normal message'}
    """

    pair: bool | None = option(None, "Two text columns are compared, not joined. Default: by their names.")
    multi_label: bool | None = option(None, "A row may have several labels. Default: by the label cells.")
    describe: tuple[str, ...] = option((), "LABEL=WORDS: what a label means. Repeat it for each label.")

    @property
    def descriptions(self) -> dict[str, str]:
        parts = [entry.partition("=") for entry in self.describe]
        if not all(label.strip() and words.strip() for label, _, words in parts):
            raise FlagpromptError('write each description as LABEL=WORDS, as in --describe "ham=a normal message"')
        labels = [label.strip().casefold() for label, _, _ in parts]
        if twice := [label for label in labels if labels.count(label) > 1]:
            raise FlagpromptError(f"--describe gives the label {twice[0]!r} twice; put all its words in one")
        return {label.strip(): words for label, _, words in parts}


@dataclass(frozen=True, kw_only=True)
class DoubtOptions(Options):
    """When a prediction is flagged. A predictor holds these as its `doubt`.

    Examples:
        >>> DoubtOptions(min_confidence=0.8).changed()
        {'min_confidence': 0.8}
    """

    min_confidence: float = option(0.5, "Below this probability, a row is flagged 'not sure'.", least=0, most=1)
    min_fit: float = option(
        0.03, "A row less typical than this share of the known labels' rows is flagged 'fits none'.", least=0, most=1
    )
    abstain: bool = option(False, "Give a flagged row no label.")


@dataclass(frozen=True, kw_only=True)
class PromptOptions(Options):
    """What the model is asked.

    Examples:
        >>> PromptOptions(pattern=1, max_length=128).pattern
        (1,)
    """

    pattern: tuple[int, ...] = option(
        (), "Index of a PVP. Zero-shot scoring averages those given (default: all); training uses one (default: 0)."
    )
    calibrate: bool | None = option(
        None, "Correct the label prior. Default: on for zero-shot patterns and for auto with labelled rows."
    )
    max_length: int | None = option(None, "Most tokens in an input. Default: the model's limit, up to 2048.", least=1)
    input_form: FormName = option("auto", "Whether the model reads a cloze or an instruction.")
    revision: str | None = option(None, "The model's branch, tag or commit on the hub. NAME@REVISION pins any model.")


@dataclass(frozen=True, kw_only=True)
class AutoOptions(Options):
    """Which models the method auto may use. Naming any model leaves out those that it would pick.

    Examples:
        >>> AutoOptions(embedding_model="intfloat/e5-small-v2").embedding_model
        ('intfloat/e5-small-v2',)
    """

    embedding_model: tuple[str, ...] = option((), "A sentence encoder for auto. Repeat it for several.")
    fast: bool = option(
        False,
        "Predict with only a small sentence encoder, which auto teaches from 500 rows: faster, and less accurate.",
    )


@dataclass(frozen=True, kw_only=True)
class MethodOptions(Options):
    """Settings that belong to particular methods, such as PET's temperature.

    Examples:
        >>> MethodOptions(repetitions=3).changed()
        {'repetitions': 3}
    """

    demonstrations: int = option(0, "Solved rows of each label that are shown with every input.", least=0)
    repetitions: int = option(1, "pet, ipet: models for each pattern.", least=1)
    weighting: Literal["accuracy", "uniform"] = option(
        "accuracy", "pet, ipet: how teachers are weighted. accuracy is their pattern's accuracy before training."
    )
    alpha: float | None = option(
        None,
        "pet, ipet: the language-model loss's share of the loss; 1e-4 in the paper. Default: none.",
        least=0,
        most=1,
    )
    temperature: float = option(2.0, "pet, ipet: the temperature that softens the soft labels.", above=0)
    student: Literal["auto", "head", "cloze"] = option(
        "auto",
        "pet, ipet: cloze learns through the best teacher's pattern, and head under a classification head. auto is "
        "cloze, and gives way to the best teacher if it fails its check.",
    )
    student_steps: int | None = option(None, "pet, ipet: steps of distillation. Default: set by the rows.", least=1)
    student_lr: float | None = option(
        None, "pet, ipet: the student's learning rate. Default: lr, or twice the model's usual one.", above=0
    )
    generations: int = option(3, "ipet: generations of models, counting the first.", least=2)
    growth: float = option(5.0, "ipet: the factor by which each generation's training set grows (d).", above=1)
    teacher_share: float = option(
        0.25, "ipet: the share of the other models that label for one (lambda).", above=0, most=1
    )
    mask_ratio: float = option(0.105, "adapet: the most of an input that is masked.", least=0, most=1)
    distil: bool = option(
        True, "auto: let a small model answer first, where that pays. From 500 rows, teaching it takes minutes."
    )
    thorough: bool = option(False, "auto: also try a larger language model, which takes four times as long.")


@dataclass(frozen=True, kw_only=True)
class ScoringOptions(Options):
    """How the model is run.

    Examples:
        >>> ScoringOptions(precision="fp32", batch_size=16).device
        'auto'
    """

    precision: Precision = option("auto", "auto is bf16 where the hardware has it, else fp32. int8 only scores.")
    device: str = option("auto", "cpu, cuda, cuda:1 or mps. auto is CUDA where there is one.")
    quantization: QuantizationName | None = option(
        None, "nf4 holds frozen weights in 4 bits. Default: as the run was fitted, or as the model is stored."
    )
    device_map: DeviceMapName | None = option(
        None, "Score a model that is too large for one device by spreading it over the GPUs, host memory and the disk."
    )
    max_memory: tuple[str, ...] = option(
        (), "DEVICE=SIZE, such as 0=20GiB or cpu=60GiB: the weights that a device map may put there. Repeat it."
    )
    batch_size: int | None = option(None, "Most rows in a batch. Default: set by their lengths.", least=1)
    model_parallel_size: int | None = option(None, "Ranks that share one copy of the model. Default: 1.", least=1)
    deepspeed_config: str | Path | Mapping[str, Any] | None = option(
        None, "A DeepSpeed config, for ZeRO and offloading.", flag=Path | None
    )
    rank_timeout: float = option(1800.0, "Seconds that a rank waits for the others before the job fails.", above=0)

    @property
    def asks_for_ranks(self) -> bool:
        """Whether it has an option that only a launched job can honour."""
        return not self.changed().keys().isdisjoint(LAUNCHER_OPTIONS)


@dataclass(frozen=True)
class Adapter:
    """The kind and size of the new weights in parameter-efficient fine-tuning (PEFT)."""

    kind: PeftName
    rank: int = 0
    alpha: float = 0
    soft_tokens: int = 0
    targets: tuple[str, ...] = ()
    dropout: float = 0


@dataclass(frozen=True, kw_only=True)
class TrainingOptions(ScoringOptions):
    """How the model is trained. `fit` and `Trainer` also take each of these as a keyword.

    Examples:
        >>> TrainingOptions(steps=100, peft="lora").lora_rank
        8
    """

    batch_size: int | None = option(
        None, "Rows in an optimizer step, over all ranks. Default: 8, or 32 from 2,000 rows.", least=1
    )
    micro_batch_size: int | None = option(
        None, "Most rows in a forward pass; gradients accumulate to the batch. Default: set by lengths.", least=1
    )
    steps: int | None = option(
        None, "Optimizer steps. Default: set by the rows, and ending once they are fitted.", least=1
    )
    epochs: float | None = option(None, "Passes over the training rows, in place of steps.", above=0)
    lr: float | None = option(None, "Peak learning rate. Default: set by the kind of model.", above=0)
    warmup: float | None = option(
        None, "Share of the steps in which the rate rises; it then falls to 0. Default: 0.1.", least=0, most=1
    )
    weight_decay: float | None = option(None, "AdamW's decay, for matrices only. Default: 0.01.", least=0)
    adam_betas: tuple[float, float] | None = option(None, "AdamW's betas. Default: 0.9 0.999.")
    adam_epsilon: float | None = option(None, "AdamW's epsilon. Default: 1e-8.", above=0)
    max_grad_norm: float | None = option(None, "Gradients are clipped to this norm, or not if 0. Default: 1.", least=0)
    peft: PeftName | None = option(None, "Train only these few new weights. Default: the whole model.")
    lora_rank: int = option(8, "LoRA's rank (r).", least=1)
    lora_alpha: float = option(16.0, "LoRA's update is scaled by this over the rank.", above=0)
    lora_targets: tuple[str, ...] = option(
        (), "A layer for LoRA, such as q_proj. Repeat it for several. Default: all the blocks' linear layers."
    )
    lora_dropout: float = option(0.0, "Dropout on the input of LoRA's update.", least=0, most=0.99)
    soft_tokens: int = option(20, "Length of p-tuning's prompt.", least=1, most=1000)
    balance: bool | None = option(None, "Weigh up the rows of rare labels. Default: on in a single-label task.")
    drop_last: bool = option(False, "Leave out each epoch's short last batch.")
    checkpoint_activations: bool | None = option(
        None, "Recompute activations in the backward pass, to save memory. Default: on with the quantization nf4."
    )
    seed: int = option(0, "Seed of the row order, dropout and any new weights.", least=0, most=2**32 - 1)
    log_interval: int = option(10, "Steps between log lines.", least=1)
    eval_interval: int | None = option(None, "Steps between dev evaluations. Default: a fifth of the run.", least=1)
    best_metric: str | None = option(
        None, "Dev figure that picks the weights to keep: a metric, loss or last. Default: the task's first metric."
    )
    save_interval: int = option(500, "Steps between checkpoints.", least=1)
    keep_checkpoints: int = option(2, "How many of the latest checkpoints stay.", least=1)
    tensorboard: str | Path | None = option(None, "A folder for TensorBoard's logs.", flag=Path | None)
    report_to: tuple[TrackerName, ...] = option(
        (), "wandb or mlflow: a service that gets the figures. Repeat it for both."
    )
    save_dir: str | Path | None = option(None, "The run folder. Without one, nothing is written.", flag=False)
    resume: bool = option(False, "Continue from the last checkpoint, or start if there is none.")
    overwrite: bool = option(False, "Replace the run or the checkpoints that the folder holds.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.steps is not None and self.epochs is not None:
            raise FlagpromptError("give steps or epochs, not both")
        for name in ("lora_rank", "lora_alpha", "lora_targets", "lora_dropout", "soft_tokens"):
            if name in self.changed() and self.peft != (kind := "p-tuning" if name == "soft_tokens" else "lora"):
                raise FlagpromptError(f"{name} goes with peft {kind}")
        if self.checkpoint_activations is None and self.quantization == "nf4" and self.peft is not None:
            # As in QLoRA. Otherwise the activations of a few hundred tokens would outweigh the 4-bit weights.
            object.__setattr__(self, "checkpoint_activations", True)
        if self.adam_betas is not None and [0 <= beta < 1 for beta in self.adam_betas] != [True, True]:
            raise FlagpromptError(f"adam_betas must be two numbers from 0 up to 1, not {self.adam_betas}")

    def for_scoring(self) -> ScoringOptions:
        """The options with which the trained model scores. Its batch is a forward pass, so it is the micro-batch."""
        return replace(ScoringOptions.picked(vars(self)), batch_size=self.micro_batch_size)

    @classmethod
    def of(cls, options: ScoringOptions) -> Self:
        """The options of a job that trains no weights. It takes no optimizer steps, so its batch is one micro-batch.

        Args:
            options: Scoring or training options, whose `batch_size` means the rows in a forward pass.

        Returns:
            Options whose `for_scoring` has that `batch_size`.
        """
        return cls.picked(vars(options) | {"micro_batch_size": options.batch_size})

    @property
    def adapter(self) -> Adapter | None:
        if self.peft == "lora":
            return Adapter("lora", self.lora_rank, self.lora_alpha, 0, self.lora_targets, self.lora_dropout)
        return self.peft and Adapter(self.peft, soft_tokens=self.soft_tokens if self.peft == "p-tuning" else 0)


# So that help() lists each group's options, from the one place where they are described.
for _group in (*Options.__subclasses__(), TrainingOptions):
    _lines = "".join(f"        {spec.name}: {spec.metadata['help']}\n" for spec in fields(_group))
    _group.__doc__ = f"{_group.__doc__}\n    Attributes:\n{_lines}"

"""Every option, declared once. The command line builds its flags from these classes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from flagprompt.errors import FlagpromptError, unknown

DEFAULT_MODEL = "FacebookAI/roberta-base"

Precision = Literal["auto", "fp32", "bf16", "fp16"]
FormName = Literal["auto", "cloze", "instruction"]


def option(default: Any, help: str, **rules: Any) -> Any:
    """Rules: `above`, `least` and `most` bound a number; `flag` is its type on the command line, or False for none."""
    return field(default=default, metadata={"help": help, **rules})


@dataclass(frozen=True, kw_only=True)
class Options:
    def __post_init__(self) -> None:
        for spec in fields(self):
            value, rules = getattr(self, spec.name), spec.metadata
            if get_origin(spec.type) is Literal and value not in get_args(spec.type):
                raise unknown(spec.name, value, get_args(spec.type))
            if get_origin(spec.type) is tuple:
                object.__setattr__(self, spec.name, (value,) if isinstance(value, str | int | Path) else tuple(value))
            if value is not None and rules.keys() & {"above", "least"}:
                _check_number(spec.name, value, whole=int in (spec.type, *get_args(spec.type)), rules=dict(rules))


def _check_number(name: str, value: Any, whole: bool, rules: dict[str, Any]) -> None:
    if not hasattr(value, "__index__" if whole else "__float__") or not math.isfinite(value):
        raise FlagpromptError(f"{name} must be a {'whole ' if whole else ''}number, not {value!r}")
    if value <= rules.get("above", -math.inf):
        raise FlagpromptError(f"{name} must be above {rules['above']}, not {value}")
    if value < rules.get("least", -math.inf):
        raise FlagpromptError(f"{name} must be at least {rules['least']}, not {value}")
    if value > rules.get("most", math.inf):
        raise FlagpromptError(f"{name} must be at most {rules['most']}, not {value}")


@dataclass(frozen=True, kw_only=True)
class FileOptions(Options):
    """Where a file keeps what the task needs, if not under the task's own names."""

    text_column: tuple[str, ...] = option(
        (), "Column with the text. Repeat it to join columns, or to name each of a task's fields in order."
    )
    label_column: str | None = option(None, "Column with the label.")
    sheet: str | None = option(None, "Sheet of a workbook.")


@dataclass(frozen=True, kw_only=True)
class TaskOptions(Options):
    """What a task file would say, for rows that come without one."""

    pair: bool | None = option(None, "Two text columns are compared, not joined. Default: by their names.")
    multi_label: bool | None = option(None, "A row may have several labels. Default: by the label cells.")
    describe: tuple[str, ...] = option((), "LABEL=WORDS: what a label means. Repeat it for each label.")

    @property
    def descriptions(self) -> dict[str, str]:
        parts = [entry.partition("=") for entry in self.describe]
        if not all(label.strip() and words.strip() for label, _, words in parts):
            raise FlagpromptError('write each description as LABEL=WORDS, as in --describe "ham=a normal message"')
        return {label.strip(): words for label, _, words in parts}


@dataclass(frozen=True, kw_only=True)
class DoubtOptions(Options):
    """When a prediction is flagged."""

    min_confidence: float = option(0.5, "Below this probability, a row is flagged 'not sure'.", least=0, most=1)
    min_fit: float = option(
        0.1, "A row less typical than this share of the known labels' rows is flagged 'fits none'.", least=0, most=1
    )
    abstain: bool = option(False, "Give a flagged row no label.")


@dataclass(frozen=True, kw_only=True)
class PromptOptions(Options):
    """What the model is asked."""

    pattern: tuple[int, ...] = option(
        (), "Index of a PVP. Zero-shot scoring averages those given (default: all); training uses one (default: 0)."
    )
    calibrate: bool | None = option(None, "Correct the label prior. Default: on for zero-shot, off for training.")
    max_length: int | None = option(None, "Most tokens in an input. Default: the model's limit, up to 2048.", least=1)
    input_form: FormName = option("auto", "Whether the model reads a cloze or an instruction.")


@dataclass(frozen=True, kw_only=True)
class AutoOptions(Options):
    """Which models the method auto may use. Naming any model leaves out those that it would pick."""

    embedding_model: tuple[str, ...] = option((), "A sentence encoder for auto. Repeat it for several.")
    fast: bool = option(False, "Use only a small sentence encoder: several times as fast, and less accurate.")


@dataclass(frozen=True, kw_only=True)
class ScoringOptions(Options):
    """How the model is run."""

    precision: Precision = option("auto", "auto is bf16 where the hardware has it, else fp32.")
    device: str = option("auto", "cpu, cuda, cuda:1 or mps. auto is CUDA where there is one.")
    batch_size: int | None = option(None, "Most rows in a batch. Default: set by their lengths.", least=1)
    model_parallel_size: int | None = option(None, "Ranks that share one copy of the model. Default: 1.", least=1)
    deepspeed_config: str | Path | Mapping[str, Any] | None = option(
        None, "A DeepSpeed config, for ZeRO and offloading.", flag=Path | None
    )
    rank_timeout: float = option(1800.0, "Seconds that a rank waits for the others before the job fails.", above=0)


@dataclass(frozen=True, kw_only=True)
class TrainingOptions(ScoringOptions):
    """How the model is trained."""

    batch_size: int | None = option(
        None, "Rows in an optimizer step, over all ranks. Default: 8, or 32 from 2,000 rows.", least=1
    )
    micro_batch_size: int | None = option(
        None, "Most rows in a forward pass; gradients accumulate to the batch. Default: set by lengths.", least=1
    )
    steps: int | None = option(None, "Optimizer steps. Default: 3 epochs, and at least 60 steps.", least=1)
    epochs: float | None = option(None, "Passes over the training rows, in place of steps.", above=0)
    lr: float | None = option(None, "Peak learning rate. Default: set by the kind of model.", above=0)
    warmup: float = option(0.1, "Share of the steps in which the rate rises; it then falls to 0.", least=0, most=1)
    weight_decay: float | None = option(None, "AdamW's decay, for matrices only. Default: 0.01.", least=0)
    adam_betas: tuple[float, float] | None = option(None, "AdamW's betas. Default: 0.9 0.999.")
    adam_epsilon: float | None = option(None, "AdamW's epsilon. Default: 1e-8.", above=0)
    max_grad_norm: float | None = option(None, "Gradients are clipped to this norm, or not if 0. Default: 1.", least=0)
    balance: bool = option(True, "Weigh up the rows of rare labels.")
    drop_last: bool = option(False, "Leave out each epoch's short last batch.")
    checkpoint_activations: bool = option(False, "Recompute activations in the backward pass, to save memory.")
    seed: int = option(0, "Seed of the row order, dropout and any new weights.", least=0, most=2**32 - 1)
    log_interval: int = option(10, "Steps between log lines.", least=1)
    eval_interval: int | None = option(None, "Steps between dev evaluations. Default: a fifth of the run.", least=1)
    best_metric: str | None = option(
        None, "Dev figure that picks the weights to keep: a metric, loss or last. Default: the task's first metric."
    )
    save_interval: int = option(500, "Steps between checkpoints.", least=1)
    keep_checkpoints: int = option(2, "How many of the latest checkpoints stay.", least=1)
    save_dir: str | Path | None = option(None, "The run folder. Without one, nothing is written.", flag=False)
    resume: bool = option(False, "Continue from the last checkpoint, or start if there is none.")
    overwrite: bool = option(False, "Replace a run with other settings.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.steps is not None and self.epochs is not None:
            raise FlagpromptError("give steps or epochs, not both")
        if self.adam_betas is not None and [0 <= beta < 1 for beta in self.adam_betas] != [True, True]:
            raise FlagpromptError(f"adam_betas must be two numbers from 0 up to 1, not {self.adam_betas}")

    def for_scoring(self) -> ScoringOptions:
        shared: dict[str, Any] = {spec.name: getattr(self, spec.name) for spec in fields(ScoringOptions)}
        return replace(ScoringOptions(**shared), batch_size=self.micro_batch_size)

    @classmethod
    def of(cls, options: ScoringOptions) -> "TrainingOptions":
        """The options whose `for_scoring` gives these."""
        shared: dict[str, Any] = {spec.name: getattr(options, spec.name) for spec in fields(ScoringOptions)}
        return cls(**shared, micro_batch_size=options.batch_size)

"""The options as keyword arguments, for editors and type checkers.

`make keywords` writes this file from options.py, so make any change there.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypedDict

from flagprompt.options import DeviceMapName, FormName, PeftName, Precision, QuantizationName, TrackerName


class TrainingKeywords(TypedDict, total=False):
    """The keywords of `Trainer`."""

    precision: Precision
    """auto is bf16 where the hardware has it, else fp32. int8 only scores."""
    device: str
    """cpu, cuda, cuda:1 or mps. auto is CUDA where there is one."""
    quantization: QuantizationName | None
    """nf4 holds frozen weights in 4 bits. Default: as the run was fitted, or as the model is stored."""
    device_map: DeviceMapName | None
    """Score a model that is too large for one device by spreading it over the GPUs, host memory and the disk."""
    max_memory: str | Sequence[str]
    """DEVICE=SIZE, such as 0=20GiB or cpu=60GiB: the weights that a device map may put there. Repeat it."""
    batch_size: int | None
    """Rows in an optimizer step, over all ranks. Default: 8, or 32 from 2,000 rows."""
    model_parallel_size: int | None
    """Ranks that share one copy of the model. Default: 1."""
    deepspeed_config: str | Path | Mapping[str, Any] | None
    """A DeepSpeed config, for ZeRO and offloading."""
    rank_timeout: float
    """Seconds that a rank waits for the others before the job fails."""
    micro_batch_size: int | None
    """Most rows in a forward pass; gradients accumulate to the batch. Default: set by lengths."""
    steps: int | None
    """Optimizer steps. Default: set by the rows, and ending once they are fitted."""
    epochs: float | None
    """Passes over the training rows, in place of steps."""
    lr: float | None
    """Peak learning rate. Default: set by the kind of model."""
    warmup: float | None
    """Share of the steps in which the rate rises; it then falls to 0. Default: 0.1."""
    weight_decay: float | None
    """AdamW's decay, for matrices only. Default: 0.01."""
    adam_betas: tuple[float, float] | None
    """AdamW's betas. Default: 0.9 0.999."""
    adam_epsilon: float | None
    """AdamW's epsilon. Default: 1e-8."""
    max_grad_norm: float | None
    """Gradients are clipped to this norm, or not if 0. Default: 1."""
    peft: PeftName | None
    """Train only these few new weights. Default: the whole model."""
    lora_rank: int
    """LoRA's rank (r)."""
    lora_alpha: float
    """LoRA's update is scaled by this over the rank."""
    lora_targets: str | Sequence[str]
    """A layer for LoRA, such as q_proj. Repeat it for several. Default: all the blocks' linear layers."""
    lora_dropout: float
    """Dropout on the input of LoRA's update."""
    soft_tokens: int
    """Length of p-tuning's prompt."""
    balance: bool | None
    """Weigh up the rows of rare labels. Default: on in a single-label task."""
    drop_last: bool
    """Leave out each epoch's short last batch."""
    checkpoint_activations: bool | None
    """Recompute activations in the backward pass, to save memory. Default: on with the quantization nf4."""
    seed: int
    """Seed of the row order, dropout and any new weights."""
    log_interval: int
    """Steps between log lines."""
    eval_interval: int | None
    """Steps between dev evaluations. Default: a fifth of the run."""
    best_metric: str | None
    """Dev figure that picks the weights to keep: a metric, loss or last. Default: the task's first metric."""
    save_interval: int
    """Steps between checkpoints."""
    keep_checkpoints: int
    """How many of the latest checkpoints stay."""
    tensorboard: str | Path | None
    """A folder for TensorBoard's logs."""
    report_to: TrackerName | Sequence[TrackerName]
    """wandb or mlflow: a service that gets the figures. Repeat it for both."""
    save_dir: str | Path | None
    """The run folder. Without one, nothing is written."""
    resume: bool
    """Continue from the last checkpoint, or start if there is none."""
    overwrite: bool
    """Replace the run or the checkpoints that the folder holds."""


class FitKeywords(TrainingKeywords, total=False):
    """The keywords of `fit`."""

    pattern: int | Sequence[int]
    """Index of a PVP. Zero-shot scoring averages those given (default: all); training uses one (default: 0)."""
    calibrate: bool | None
    """Correct the label prior. Default: on for zero-shot patterns and for auto with labelled rows."""
    max_length: int | None
    """Most tokens in an input. Default: the model's limit, up to 2048."""
    input_form: FormName
    """Whether the model reads a cloze or an instruction."""
    revision: str | None
    """The model's branch, tag or commit on the hub. NAME@REVISION pins any model."""
    embedding_model: str | Sequence[str]
    """A sentence encoder for auto. Repeat it for several."""
    fast: bool
    """Predict with only a small sentence encoder, which auto teaches from 500 rows: faster, and less accurate."""
    demonstrations: int
    """Solved rows of each label that are shown with every input."""
    repetitions: int
    """pet, ipet: models for each pattern."""
    weighting: Literal["accuracy", "uniform"]
    """pet, ipet: how teachers are weighted. accuracy is their pattern's accuracy before training."""
    alpha: float | None
    """pet, ipet: the language-model loss's share of the loss; 1e-4 in the paper. Default: none."""
    temperature: float
    """pet, ipet: the temperature that softens the soft labels."""
    student: Literal["auto", "head", "cloze"]
    """pet, ipet: cloze learns through the best teacher's pattern, and head under a classification head. auto is cloze,
    and gives way to the best teacher if it fails its check."""
    student_steps: int | None
    """pet, ipet: steps of distillation. Default: set by the rows."""
    student_lr: float | None
    """pet, ipet: the student's learning rate. Default: lr, or twice the model's usual one."""
    generations: int
    """ipet: generations of models, counting the first."""
    growth: float
    """ipet: the factor by which each generation's training set grows (d)."""
    teacher_share: float
    """ipet: the share of the other models that label for one (lambda)."""
    mask_ratio: float
    """adapet: the most of an input that is masked."""
    distil: bool
    """auto: let a small model answer first, where that pays. From 500 rows, teaching it takes minutes."""
    thorough: bool
    """auto: also try a larger language model, which takes four times as long."""


@dataclass(kw_only=True, repr=False, eq=False)
class EstimatorParameters:
    """The options that `ClozeClassifier` takes as parameters."""

    text_column: str | Sequence[str] = ()
    """Column with the text. Repeat it to join columns, or to name each of a task's fields in order."""
    label_column: str | None = None
    """Column with the label."""
    pair: bool | None = None
    """Two text columns are compared, not joined. Default: by their names."""
    multi_label: bool | None = None
    """A row may have several labels. Default: by the label cells."""
    min_confidence: float = 0.5
    """Below this probability, a row is flagged 'not sure'."""
    min_fit: float = 0.03
    """A row less typical than this share of the known labels' rows is flagged 'fits none'."""
    abstain: bool = False
    """Give a flagged row no label."""
    pattern: int | Sequence[int] = ()
    """Index of a PVP. Zero-shot scoring averages those given (default: all); training uses one (default: 0)."""
    calibrate: bool | None = None
    """Correct the label prior. Default: on for zero-shot patterns and for auto with labelled rows."""
    max_length: int | None = None
    """Most tokens in an input. Default: the model's limit, up to 2048."""
    input_form: FormName = "auto"
    """Whether the model reads a cloze or an instruction."""
    revision: str | None = None
    """The model's branch, tag or commit on the hub. NAME@REVISION pins any model."""
    embedding_model: str | Sequence[str] = ()
    """A sentence encoder for auto. Repeat it for several."""
    fast: bool = False
    """Predict with only a small sentence encoder, which auto teaches from 500 rows: faster, and less accurate."""
    demonstrations: int = 0
    """Solved rows of each label that are shown with every input."""
    repetitions: int = 1
    """pet, ipet: models for each pattern."""
    weighting: Literal["accuracy", "uniform"] = "accuracy"
    """pet, ipet: how teachers are weighted. accuracy is their pattern's accuracy before training."""
    alpha: float | None = None
    """pet, ipet: the language-model loss's share of the loss; 1e-4 in the paper. Default: none."""
    temperature: float = 2.0
    """pet, ipet: the temperature that softens the soft labels."""
    student: Literal["auto", "head", "cloze"] = "auto"
    """pet, ipet: cloze learns through the best teacher's pattern, and head under a classification head. auto is cloze,
    and gives way to the best teacher if it fails its check."""
    student_steps: int | None = None
    """pet, ipet: steps of distillation. Default: set by the rows."""
    student_lr: float | None = None
    """pet, ipet: the student's learning rate. Default: lr, or twice the model's usual one."""
    generations: int = 3
    """ipet: generations of models, counting the first."""
    growth: float = 5.0
    """ipet: the factor by which each generation's training set grows (d)."""
    teacher_share: float = 0.25
    """ipet: the share of the other models that label for one (lambda)."""
    mask_ratio: float = 0.105
    """adapet: the most of an input that is masked."""
    distil: bool = True
    """auto: let a small model answer first, where that pays. From 500 rows, teaching it takes minutes."""
    thorough: bool = False
    """auto: also try a larger language model, which takes four times as long."""
    precision: Precision = "auto"
    """auto is bf16 where the hardware has it, else fp32. int8 only scores."""
    device: str = "auto"
    """cpu, cuda, cuda:1 or mps. auto is CUDA where there is one."""
    quantization: QuantizationName | None = None
    """nf4 holds frozen weights in 4 bits. Default: as the run was fitted, or as the model is stored."""
    device_map: DeviceMapName | None = None
    """Score a model that is too large for one device by spreading it over the GPUs, host memory and the disk."""
    max_memory: str | Sequence[str] = ()
    """DEVICE=SIZE, such as 0=20GiB or cpu=60GiB: the weights that a device map may put there. Repeat it."""
    batch_size: int | None = None
    """Rows in an optimizer step, over all ranks. Default: 8, or 32 from 2,000 rows."""
    model_parallel_size: int | None = None
    """Ranks that share one copy of the model. Default: 1."""
    deepspeed_config: str | Path | Mapping[str, Any] | None = None
    """A DeepSpeed config, for ZeRO and offloading."""
    rank_timeout: float = 1800.0
    """Seconds that a rank waits for the others before the job fails."""
    micro_batch_size: int | None = None
    """Most rows in a forward pass; gradients accumulate to the batch. Default: set by lengths."""
    steps: int | None = None
    """Optimizer steps. Default: set by the rows, and ending once they are fitted."""
    epochs: float | None = None
    """Passes over the training rows, in place of steps."""
    lr: float | None = None
    """Peak learning rate. Default: set by the kind of model."""
    warmup: float | None = None
    """Share of the steps in which the rate rises; it then falls to 0. Default: 0.1."""
    weight_decay: float | None = None
    """AdamW's decay, for matrices only. Default: 0.01."""
    adam_betas: tuple[float, float] | None = None
    """AdamW's betas. Default: 0.9 0.999."""
    adam_epsilon: float | None = None
    """AdamW's epsilon. Default: 1e-8."""
    max_grad_norm: float | None = None
    """Gradients are clipped to this norm, or not if 0. Default: 1."""
    peft: PeftName | None = None
    """Train only these few new weights. Default: the whole model."""
    lora_rank: int = 8
    """LoRA's rank (r)."""
    lora_alpha: float = 16.0
    """LoRA's update is scaled by this over the rank."""
    lora_targets: str | Sequence[str] = ()
    """A layer for LoRA, such as q_proj. Repeat it for several. Default: all the blocks' linear layers."""
    lora_dropout: float = 0.0
    """Dropout on the input of LoRA's update."""
    soft_tokens: int = 20
    """Length of p-tuning's prompt."""
    balance: bool | None = None
    """Weigh up the rows of rare labels. Default: on in a single-label task."""
    drop_last: bool = False
    """Leave out each epoch's short last batch."""
    checkpoint_activations: bool | None = None
    """Recompute activations in the backward pass, to save memory. Default: on with the quantization nf4."""
    seed: int = 0
    """Seed of the row order, dropout and any new weights."""
    log_interval: int = 10
    """Steps between log lines."""
    eval_interval: int | None = None
    """Steps between dev evaluations. Default: a fifth of the run."""
    best_metric: str | None = None
    """Dev figure that picks the weights to keep: a metric, loss or last. Default: the task's first metric."""
    save_interval: int = 500
    """Steps between checkpoints."""
    keep_checkpoints: int = 2
    """How many of the latest checkpoints stay."""
    tensorboard: str | Path | None = None
    """A folder for TensorBoard's logs."""
    report_to: TrackerName | Sequence[TrackerName] = ()
    """wandb or mlflow: a service that gets the figures. Repeat it for both."""
    save_dir: str | Path | None = None
    """The run folder. Without one, nothing is written."""
    resume: bool = False
    """Continue from the last checkpoint, or start if there is none."""
    overwrite: bool = False
    """Replace the run or the checkpoints that the folder holds."""

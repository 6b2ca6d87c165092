"""Opens a run folder. An exported one needs no torch."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from safetensors import SafetensorError
from safetensors.numpy import load_file

from flagprompt.cloze import CollateStrategy, collate_strategy, head_strategy, probe_strategy
from flagprompt.errors import FlagpromptError
from flagprompt.options import ScoringOptions
from flagprompt.predictors.base import Array, Predictor, Scorer
from flagprompt.predictors.cascade import from_stored, stages_of
from flagprompt.predictors.ensemble import Ensemble
from flagprompt.predictors.languages import legacy_languages
from flagprompt.predictors.onnx.runtime import OnnxModel, OnnxScorer
from flagprompt.predictors.runs.legacy_encoders import legacy_config, settle_legacy_pooling
from flagprompt.predictors.runs.manifest import StoredModel, read_manifest
from flagprompt.predictors.sharing.download import locate_run
from flagprompt.predictors.stacked import FeatureExtractor, StackedPredictor
from flagprompt.predictors.training_record import TrainingRecord
from flagprompt.tasks import PVP, Task


def load_run(folder: str | Path, options: ScoringOptions | None = None, max_length: int | None = None) -> Predictor:
    """Open a run folder, as written by `flagprompt train`, `fit`, `save_run` or `export_onnx`.

    No code from the folder is run. An exported run opens and predicts without torch.

    Args:
        folder: The run folder, or as text, the run's OWNER/NAME on the hub.
        options: The device, precision and batch size to score with. A run that was fitted in nf4 scores in nf4,
            unless their `quantization` is `none`.
        max_length: The most tokens in an input, in place of the limit that the run was saved with. A longer row is cut.

    Returns:
        The predictor. Its weights are read when it first predicts.

    Raises:
        FlagpromptError: If the folder is not a finished run, is damaged, or was written by a later version, or if the
            model under its adapter has changed.

    Examples:
        >>> from flagprompt import load_run, zero_shot
        >>> zero_shot("examples/tickets/task.toml").save("run")
        >>> load_run("run").task.labels
        ('billing', 'delivery', 'bug', 'praise')
    """
    folder, options = locate_run(folder), options or ScoringOptions()
    manifest = read_manifest(folder)
    if manifest.is_exported and (options.quantization or options.device_map or options.max_memory):
        raise FlagpromptError(f"{folder} is exported to ONNX, so it takes no quantization, device_map or max_memory")
    task, options = manifest.task, replace(options, quantization=options.quantization or manifest.quantization)
    models = [_load_model(stored, folder, task, manifest.is_exported) for stored in manifest.models]
    parts = [
        _scorer_class(manifest.is_exported)(
            task=task,
            options=options,
            model=models[part.model],
            strategy=_strategy(task, models[part.model], part.pvp, max_length or part.max_length),
            calibration=part.calibration,
        )
        for part in manifest.parts
    ]
    predictor: Predictor = parts[0] if len(parts) == 1 else Ensemble(task=task, options=options, members=parts)
    if manifest.head is not None:
        extractors: list[FeatureExtractor] = [
            [parts[index] for index in indices] for indices in manifest.head.extractors
        ]
        predictor = _from_tensors(folder / manifest.head.file, partial(from_stored, task, options, extractors))
    if manifest.format == 1 and isinstance(predictor, StackedPredictor):
        settle_legacy_pooling(predictor, folder)
        predictor.head.languages = legacy_languages([stored.name for stored in manifest.models], manifest.training)
    for stage in stages_of(predictor) if max_length is not None else ():
        stage.head.in_windows = False
    predictor.temperature = manifest.temperature
    predictor.training = cast("TrainingRecord | None", manifest.training)
    if manifest.trained_rows is not None:
        digests = _from_tensors(folder / manifest.trained_rows, lambda tensors: tensors["digests"].tolist())
        predictor.trained_rows = frozenset(digests)
    return predictor


def _from_tensors[T](path: Path, build: Callable[[dict[str, Array]], T]) -> T:
    try:
        return build(load_file(path))
    except OSError, SafetensorError, KeyError, TypeError:
        raise FlagpromptError(f"{path.parent}: its {path.name} is missing or damaged") from None


def _scorer_class(is_exported: bool) -> type[Scorer]:
    if is_exported:
        return OnnxScorer

    from flagprompt.predictors.single import TorchScorer

    return TorchScorer


def _strategy(task: Task, model: Any, pvp: PVP, max_length: int) -> CollateStrategy:
    """The collate strategy that a scorer was saved with. A PVP with no verbalizer is read only for hidden states."""
    if model.kind != "cloze":
        return head_strategy(task, model.tokenizer, max_length, pvp)
    is_probe = not pvp.verbalizer and not task.is_choice
    return (probe_strategy if is_probe else collate_strategy)(task, model.tokenizer, pvp, max_length)


def _load_model(stored: StoredModel, folder: Path, task: Task, is_exported: bool) -> Any:
    if stored.folder is not None and not (folder / stored.folder).is_dir():
        raise FlagpromptError(f"{folder}: its weights, in {stored.folder}, are missing")
    if is_exported:
        return OnnxModel(folder / str(stored.folder), stored.kind, stored.name, stored.legacy_frame)

    from flagprompt.models import ClozeModel, EncoderModel, HeadModel, Model
    from flagprompt.models.checksums import sampled_fingerprint
    from flagprompt.models.soft_verbalizer_model import SoftVerbalizerModel

    is_whole = stored.folder is not None and stored.adapter is None
    name, revision = (folder / str(stored.folder), None) if is_whole else (stored.name, stored.revision)
    model: Model
    if stored.kind == "head":
        model = HeadModel.from_pretrained(name, task, revision=revision, trained=is_whole)
    elif stored.kind == "encoder":
        config = stored.encoder or legacy_config(name, revision)
        model = EncoderModel.from_pretrained(name, revision=revision, config=config)
    else:
        model = ClozeModel.from_pretrained(
            name, revision=revision, tokenizer=stored.tokenizer, input_form=stored.input_form
        )
        if stored.soft_verbalizer:  # the stored vectors need no words to start from
            model = SoftVerbalizerModel.over(model, [()] * len(task.outcomes), trained=is_whole)
    model.source = model.source._replace(name=stored.name)  # not the name of its folder in the run
    if stored.legacy_frame:
        model.use_legacy_frame()
    if stored.adapter is not None:
        found = sampled_fingerprint(model.source.folder) if stored.checksum is None else model.files_checksum
        if found != (stored.checksum or stored.fingerprint):
            other = f"other weights than {name} now has, or with another config or tokenizer"
            raise FlagpromptError(f"{folder}: its adapter was trained on {other}")
        model.adapt(stored.adapter, folder / str(stored.folder))
    return model

"""Writes a run again with ONNX graphs in place of its torch models."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from flagprompt.errors import FlagpromptError, require
from flagprompt.options import ScoringOptions
from flagprompt.parallel.ranks import Ranks
from flagprompt.predictors.base import Predictor, Scorer
from flagprompt.predictors.ensemble import Ensemble
from flagprompt.predictors.onnx.graph import check_exportable, write_graph
from flagprompt.predictors.onnx.requirements import requirements_file, runtime_requirements
from flagprompt.predictors.onnx.runtime import GRAPH_FILE, INPUT_FILE, GraphInput, OnnxModel, OnnxScorer
from flagprompt.predictors.runs.manifest import MANIFEST, read_manifest
from flagprompt.predictors.runs.save import write_run
from flagprompt.predictors.stacked import StackedPredictor
from flagprompt.tasks import Example
from flagprompt.utils.reporting import log
from flagprompt.utils.storage import Output, locked, scratch

_TRIAL_TEXTS = ("Yes.", "The second text is rather longer than the first, so that one of them is padded. " * 3)
_EXACT = ScoringOptions(precision="fp32", device="cpu")


def export_onnx(predictor: Predictor, folder: str | Path, overwrite: bool = False) -> Predictor:
    """Write an auto or single-token run to a folder as ONNX. Returns the exported run, which `load_run` opens too.

    A folder that holds anything needs `overwrite`. That replaces an earlier export, and leaves all other files alone.
    """
    folder = Path(folder)
    for part in predictor.parts:
        if part.is_exported:
            raise FlagpromptError("this run is already exported")
        check_exportable(part.model, part.strategy)
    for module in ("onnxruntime", "onnxscript"):
        require(module, "onnx")
    _check_holds_no_run(folder)
    output = Output(folder, overwrite, [part.model.source.folder for part in predictor.parts], is_folder=True)
    requirements_file(folder)
    with locked(folder), scratch(folder) as work:
        with_states = isinstance(predictor, StackedPredictor)
        parts = [_export_part(part, with_states, work / str(index)) for index, part in enumerate(predictor.parts)]
        exported, requirements = _rebuilt(predictor, parts), runtime_requirements()
        _check_holds_no_run(folder)
        output.check()
        listed = requirements_file(folder)
        write_run(exported, folder, Ranks())
        with listed.writing() as partial:
            partial.write_text(requirements, encoding="utf-8")
    log.info("the libraries that it needs are listed in %s", listed.path)
    return exported


def _check_holds_no_run(folder: Path) -> None:
    is_finished = (folder / MANIFEST).exists()
    if (is_finished and not read_manifest(folder).is_exported) or any(folder.glob("checkpoints/step-????????")):
        raise FlagpromptError(f"{folder} already holds a run, which an export never replaces; use another folder")


def _export_part(part: Scorer, with_states: bool, folder: Path) -> OnnxScorer:
    model, form = part.model, part.model.tokenizer.form
    log.info("exporting %s", model.source.name)
    folder.mkdir()
    write_graph(model, part.strategy, with_states, folder / GRAPH_FILE)
    model.tokenizer.vocabulary.save(folder)
    has_mask = model.kind == "cloze" and not (form.left_to_right or form.instruction)
    blank = [model.tokenizer.get_command("MASK").id] * has_mask
    (folder / INPUT_FILE).write_bytes(msgspec.json.encode(GraphInput(form, blank)))
    graph = OnnxModel(folder, model.kind, model.source.name)
    exported = OnnxScorer(task=part.task, model=graph, strategy=part.strategy, calibration=part.calibration)
    _check_agreement(part, exported, with_states)
    return exported


def _check_agreement(part: Scorer, exported: Scorer, with_states: bool) -> None:
    """A tracer can fix in place what should depend on the input, and say nothing."""
    records = part.strategy([Example(dict.fromkeys(part.task.fields, text)) for text in _TRIAL_TEXTS])
    readings = (each.read(records, _EXACT, lambda rows: None, with_states) for each in (part, exported))
    for own, theirs in zip(*readings, strict=True):
        pairs = [(own.states[name], theirs.states[name]) for name in own.states]
        pairs += [(own.scores, theirs.scores)] if part.strategy.pvp.verbalizer else []
        if not all(np.allclose(*pair, atol=1e-3 * max(1, np.abs(pair[0]).max())) for pair in pairs):
            raise FlagpromptError(f"the ONNX graph of {part.model.source.name} doesn't give the model's own scores")


def _rebuilt(predictor: Predictor, parts: Sequence[Scorer]) -> Predictor:
    if isinstance(predictor, StackedPredictor):
        remaining = iter(parts)
        return replace(predictor, views=[[next(remaining) for _ in view] for view in predictor.views], options=_EXACT)
    if isinstance(predictor, Ensemble):
        return replace(predictor, members=parts, options=_EXACT)
    return replace(parts[0], training=predictor.training, trained_rows=predictor.trained_rows)

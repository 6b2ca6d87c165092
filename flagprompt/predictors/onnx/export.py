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
from flagprompt.predictors.cascade import Cascade, stages_of
from flagprompt.predictors.ensemble import Ensemble
from flagprompt.predictors.onnx.graph import check_exportable, write_graph
from flagprompt.predictors.onnx.int8 import quantize_graph
from flagprompt.predictors.onnx.requirements import requirements_file, runtime_requirements
from flagprompt.predictors.onnx.runtime import GRAPH_FILE, INPUT_FILE, GraphInput, OnnxModel, OnnxScorer
from flagprompt.predictors.runs.manifest import MANIFEST, read_manifest
from flagprompt.predictors.runs.save import write_run
from flagprompt.tasks import Example
from flagprompt.utils.reporting import log
from flagprompt.utils.storage import Output, locked, scratch

_TRIAL_TEXTS = ("Yes.", "The second text is rather longer than the first, so that one of them is padded. " * 3)
_EXACT = ScoringOptions(precision="fp32", device="cpu")
# How far a graph may be off: as a share of the largest value, and for label scores, which may all be small, in logits.
_TOLERANCE, _INT8_TOLERANCE = (1e-3, 1e-3), (0.1, 0.5)


def export_onnx(predictor: Predictor, folder: str | Path, overwrite: bool = False, *, int8: bool = False) -> Predictor:
    """Write a predictor as a run folder of ONNX graphs, which predicts without torch.

    Each graph is checked against its model before the run is written. The folder also gets a requirements file with
    the libraries that it needs. Exporting needs `flagprompt[onnx]`.

    Args:
        predictor: One from the method auto or soft-verbalizer, or a cloze whose label words are each one token.
        folder: Where to write.
        overwrite: Write into a folder that is not empty. That replaces an earlier export, and no other file.
        int8: Store and multiply the layers' matrices in 8 bits. The graphs are smaller, and the probabilities move a
            little.

    Returns:
        The exported predictor, which scores on the CPU. `load_run(folder)` gives the same.

    Raises:
        FlagpromptError: If this kind of predictor or model can't be exported, or the folder holds a run that is not
            an export.

    Examples:
        >>> from flagprompt import export_onnx, fit, load_run, load_task
        >>> task = load_task("examples/tickets/task.toml")
        >>> exported = export_onnx(fit(task, task.read("examples/tickets/train.csv"), fast=True), "exported")
        >>> load_run("exported").predict(["The parcel never came."])[0].label in task.labels
        True
    """
    folder = Path(folder)
    for scorer in predictor.parts:
        if scorer.is_exported:
            raise FlagpromptError("this run is already exported")
        if scorer.model.is_in_nf4(predictor.options.quantization):
            raise FlagpromptError("an ONNX graph can't hold nf4 weights; if the run has an adapter, merge that first")
        check_exportable(scorer.model, scorer.strategy)
    for module in ("onnxruntime", "onnxscript"):
        require(module, "onnx")
    _check_holds_no_run(folder)
    output = Output(folder, overwrite, [scorer.model.source.folder for scorer in predictor.parts], is_folder=True)
    requirements_file(folder)
    with locked(folder), scratch(folder) as work:
        with_states, numbered = bool(stages_of(predictor)), enumerate(predictor.parts)
        parts = [_export_scorer(scorer, with_states, int8, work / str(index)) for index, scorer in numbered]
        exported, requirements = _rebuilt(predictor, parts), runtime_requirements()
        _check_holds_no_run(folder)
        output.check()
        listed = requirements_file(folder)
        write_run(exported, folder, Ranks(), from_scratch_files=True)
        with listed.writing() as partial:
            partial.write_text(requirements, encoding="utf-8")
    log.info("the libraries that it needs are listed in %s", listed.path)
    return exported


def _check_holds_no_run(folder: Path) -> None:
    is_finished = (folder / MANIFEST).exists()
    if (is_finished and not read_manifest(folder).is_exported) or any(folder.glob("checkpoints/step-????????")):
        raise FlagpromptError(f"{folder} already holds a run, which an export never replaces; use another folder")


def _export_scorer(scorer: Scorer, with_states: bool, int8: bool, folder: Path) -> OnnxScorer:
    model, form = scorer.model, scorer.model.tokenizer.form
    log.info("exporting %s", model.source.name)
    folder.mkdir()
    write_graph(model, scorer.strategy, with_states, folder / GRAPH_FILE)
    model.tokenizer.vocabulary.save(folder)
    has_mask = model.kind == "cloze" and not (form.left_to_right or form.instruction)
    blank = [model.tokenizer.get_command("MASK").id] * has_mask
    (folder / INPUT_FILE).write_bytes(msgspec.json.encode(GraphInput(form, blank)))
    graph = OnnxModel(folder, model.kind, model.source.name)
    exported = OnnxScorer(task=scorer.task, model=graph, strategy=scorer.strategy, calibration=scorer.calibration)
    _check_agreement(scorer, exported, with_states, int8=False)
    if int8:
        exported.model = OnnxModel(folder, model.kind, model.source.name)  # with no session on the old files yet
        del graph
        quantize_graph(folder / GRAPH_FILE)
        _check_agreement(scorer, exported, with_states, int8=True)
    return exported


def _check_agreement(scorer: Scorer, exported: Scorer, with_states: bool, int8: bool) -> None:
    """Compare the graph with its model, since tracing can silently freeze a value that should depend on the input."""
    records = scorer.strategy([Example(dict.fromkeys(scorer.task.fields, text)) for text in _TRIAL_TEXTS])
    share, logits = _INT8_TOLERANCE if int8 else _TOLERANCE
    outputs = (each.read(records, _EXACT, lambda rows: None, with_states) for each in (scorer, exported))
    for own, theirs in zip(*outputs, strict=True):
        pairs = [(own.states[name], theirs.states[name], 0.0) for name in own.states]
        pairs += [(own.scores, theirs.scores, logits)] if scorer.strategy.pvp.verbalizer else []
        if not all(np.allclose(a, b, atol=max(share * np.abs(a).max(), least)) for a, b, least in pairs):
            fault = f"the ONNX graph of {scorer.model.source.name} doesn't give the model's own scores"
            raise FlagpromptError(fault + " in 8 bits; leave out --int8" * int8)


def _rebuilt(predictor: Predictor, parts: Sequence[Scorer]) -> Predictor:
    """The same kind of predictor, made of the exported scorers."""
    exported = dict(zip(map(id, predictor.parts), parts, strict=True))
    stages = [
        replace(stage, extractors=[[exported[id(each)] for each in own] for own in stage.extractors], options=_EXACT)
        for stage in stages_of(predictor)
    ]
    if isinstance(predictor, Cascade):
        return replace(predictor, first=stages[0], second=stages[1], options=_EXACT)
    if stages:
        return stages[0]
    if isinstance(predictor, Ensemble):
        return replace(predictor, members=parts, options=_EXACT)
    return replace(
        parts[0], temperature=predictor.temperature, training=predictor.training, trained_rows=predictor.trained_rows
    )

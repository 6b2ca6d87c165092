"""Runs an exported graph with ONNX Runtime. Nothing here, or in what it imports, needs torch."""

import shutil
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from flagprompt.cloze import Batch, InputForm, Record, TokenizerAdapter
from flagprompt.cloze.tokenization.glm_vocabulary import GLMVocabulary
from flagprompt.cloze.tokenization.vocabularies import load_vocabulary
from flagprompt.errors import FlagpromptError, first_line, located, require
from flagprompt.options import ScoringOptions
from flagprompt.predictors.base import Advance, Scorer, ScorerOutput
from flagprompt.utils.hub import Source

GRAPH_FILE, INPUT_FILE = "model.onnx", "input.json"
_TOKENS_AT_ONCE = 1024


class GraphInput(msgspec.Struct):
    """How to build a graph's input. It is stored beside the graph, as the model families' code needs torch."""

    form: InputForm
    blank: list[int]  # the ids that stand at the blank


class OnnxModel:
    """An exported model's folder. It has as much of `Model`'s interface as scoring and saving use."""

    trained_as = adapter = None

    def __init__(self, folder: Path, kind: str, name: str, legacy_frame: bool = False) -> None:
        self.source, self.kind = Source(name, None, folder), kind
        with located(folder):
            try:
                self.input = msgspec.json.decode((folder / INPUT_FILE).read_bytes(), type=GraphInput)
            except OSError, msgspec.DecodeError:
                raise FlagpromptError(f"its {INPUT_FILE} is missing or damaged") from None
            vocabulary = GLMVocabulary(folder) if self.input.form.encodes_apart else load_vocabulary(folder)
        form = replace(self.input.form, legacy_frame=True) if legacy_frame else self.input.form
        self.tokenizer = TokenizerAdapter(vocabulary, form)

    @cached_property
    def session(self) -> Any:
        runtime = require("onnxruntime", "onnx")
        try:
            return runtime.InferenceSession(self.source.folder / GRAPH_FILE, providers=["CPUExecutionProvider"])
        except Exception as error:  # its errors share no base
            raise FlagpromptError(f"{self.source.folder}: its graph can't be loaded: {first_line(error)}") from None

    def save(self, folder: Path) -> None:
        shutil.copytree(self.source.folder, folder)

    def has_files(self) -> bool:
        return self.source.folder.exists()

    def move_to(self, folder: Path) -> None:
        self.source = self.source._replace(folder=folder)


@dataclass(kw_only=True)
class OnnxScorer(Scorer):
    """A scorer that runs an ONNX graph, on batches of rows of similar length."""

    is_exported = True
    model: OnnxModel

    def read(
        self, records: Batch, options: ScoringOptions, advance: Advance, states: bool = False
    ) -> list[ScorerOutput]:
        if options.precision not in ("auto", "fp32") or options.device not in ("auto", "cpu"):
            raise FlagpromptError(
                "an exported run is scored on the CPU, in fp32 or its own int8; leave out --precision and --device"
            )
        if options.deepspeed_config is not None or (options.model_parallel_size or 1) > 1:
            raise FlagpromptError(
                "an exported run isn't sharded; leave out --deepspeed-config and --model-parallel-size"
            )
        rows = records.records
        pending = sorted(range(len(rows)), key=lambda index: len(self._ids(rows[index])), reverse=True)
        results: dict[int, ScorerOutput] = {}
        while pending:
            count = options.batch_size or max(1, _TOKENS_AT_ONCE // len(self._ids(rows[pending[0]])))
            indices, pending = pending[:count], pending[count:]
            results.update(zip(indices, self._run([rows[index] for index in indices]), strict=True))
            advance(len(indices))
        return [results[index] for index in range(len(rows))]

    def _ids(self, record: Record) -> list[int]:
        return record.before + self.model.input.blank + record.after or [self.model.tokenizer.get_command("CLS").id]

    def _run(self, records: list[Record]) -> list[ScorerOutput]:
        rows, session = list(map(self._ids, records)), self.model.session
        mask = np.arange(len(rows[0])) < np.array([[len(row)] for row in rows])
        ids = np.full(mask.shape, self.model.tokenizer.get_command("PAD").id)
        ids[mask] = np.concatenate(rows)
        given = {"input_ids": ids, "attention_mask": mask, "blanks": [len(record.before) for record in records]}
        inputs = {each.name: np.asarray(given[each.name], dtype=np.int64) for each in session.get_inputs()}
        outputs = dict(zip((each.name for each in session.get_outputs()), session.run(None, inputs), strict=True))
        scores = outputs.pop("scores", np.zeros((len(rows), 1))).astype(np.float64)
        return [ScorerOutput(row, {name: outputs[name][index] for name in outputs}) for index, row in enumerate(scores)]

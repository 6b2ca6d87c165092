"""Recovers the pooling of a format-1 run's sentence encoders, which its manifest doesn't record.

They pooled by the first token, the last or the mean, as the pooling file said if there was one. They ran no other
sentence-transformers module.
"""

from pathlib import Path
from typing import Any

import numpy as np
from msgspec import structs

from flagprompt.cloze.default_patterns import label_texts
from flagprompt.errors import located
from flagprompt.options import ScoringOptions
from flagprompt.predictors.base import Scorer
from flagprompt.predictors.head import HeadTerm, rbf_kernel
from flagprompt.predictors.runs.manifest import MANIFEST
from flagprompt.predictors.stacked import StackedPredictor
from flagprompt.tasks import Example
from flagprompt.utils.encoder_config import POOLING_FILE, EncoderConfig, read_json
from flagprompt.utils.hub import fetch


def legacy_config(name: str | Path, revision: str | None) -> EncoderConfig:
    """The pooling that format 1 would have taken from the model's files as they are now."""
    with located(name):
        folder = fetch(name, revision).folder
        settings = read_json(folder, POOLING_FILE, dict[str, Any]) if (folder / POOLING_FILE).is_file() else {}
    if settings.get("pooling_mode_cls_token") or settings.get("pooling_mode") == "cls":
        return EncoderConfig(pooling=("cls",))
    if settings.get("pooling_mode_lasttoken") or settings.get("pooling_mode") == "lasttoken":
        return EncoderConfig(pooling=("lasttoken",))
    return EncoderConfig()


def settle_legacy_pooling(predictor: StackedPredictor, folder: Path) -> None:
    """Set each hub encoder's pooling to the one that the head was fitted on.

    If the hub's cache lacked the pooling file at that time, it was the mean, whatever the file says.
    """
    for index, (scorer, *_) in enumerate(predictor.extractors):
        model = scorer.model
        if model.kind != "encoder" or model.source.revision is None or model.config.pooling == ("mean",):
            continue
        by_file, by_mean = model.config, structs.replace(model.config, pooling=("mean",))
        term, texts = predictor.head.terms.get(f"{index}.embedding"), label_texts(predictor.task)
        if term is None or texts is None:
            model.config = by_mean if _cache_has_gained_pooling(model.source.folder, folder) else by_file
        else:
            model.config = max((by_file, by_mean), key=lambda config: _match(scorer, config, term, texts))


def _match(scorer: Scorer, config: EncoderConfig, term: HeadTerm, texts: list[str]) -> float:
    """How well a config reproduces the head's first kernel centres, which embed the labels' names. 1 is exactly."""
    scorer.model.config, fields = config, scorer.task.fields
    rows = scorer.strategy([Example(dict.fromkeys(fields, "") | {fields[0]: text}) for text in texts[:8]])
    outputs = scorer.read(rows, ScoringOptions(precision="fp32", device="cpu"), lambda rows: None, states=True)
    embeddings = term.scaled(np.stack([output.states["states"] for output in outputs]))
    return 0.0 if term.centres is None else float(rbf_kernel(embeddings, term.centres).max(axis=1).mean())


def _cache_has_gained_pooling(snapshot: Path, run: Path) -> bool:
    """Whether the model came into the cache before the run was written, and its pooling file only after."""
    files = (snapshot / "config.json", run / MANIFEST, snapshot / POOLING_FILE)
    model, written, pooling = (file.lstat().st_mtime_ns for file in files)
    return model <= written < pooling

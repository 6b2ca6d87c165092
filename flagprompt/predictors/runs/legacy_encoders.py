"""Recovers what the encoders of a format-1 run did, which its manifest doesn't say.

They took the first token, the last or the mean, by the pooling file if there was one, and followed no other module.
"""

from pathlib import Path
from typing import Any

import numpy as np
from msgspec import structs

from flagprompt.cloze.default_patterns import label_texts
from flagprompt.errors import located
from flagprompt.options import ScoringOptions
from flagprompt.predictors.base import Scorer
from flagprompt.predictors.runs.manifest import MANIFEST
from flagprompt.predictors.stacked import HeadTerm, StackedPredictor, rbf_kernel
from flagprompt.tasks import Example
from flagprompt.utils.encoder_config import POOLING_FILE, EncoderConfig, read_json
from flagprompt.utils.hub import fetch


def legacy_config(name: str | Path, revision: str | None) -> EncoderConfig:
    with located(name):
        folder = fetch(name, revision).folder
        settings = read_json(folder, POOLING_FILE, dict[str, Any]) if (folder / POOLING_FILE).is_file() else {}
    if settings.get("pooling_mode_cls_token") or settings.get("pooling_mode") == "cls":
        return EncoderConfig(pooling=("cls",))
    if settings.get("pooling_mode_lasttoken") or settings.get("pooling_mode") == "lasttoken":
        return EncoderConfig(pooling=("lasttoken",))
    return EncoderConfig()


def settle_legacy_pooling(predictor: StackedPredictor, folder: Path) -> None:
    """The hub's cache may have lacked the pooling file when the head was fitted, which then learnt from the mean."""
    for index, (part, *_) in enumerate(predictor.views):
        model = part.model
        if model.kind != "encoder" or model.source.revision is None or model.config.pooling == ("mean",):
            continue
        by_file, by_mean = model.config, structs.replace(model.config, pooling=("mean",))
        term, texts = predictor.head.terms.get(f"{index}.embedding"), label_texts(predictor.task)
        if term is None or texts is None:
            model.config = by_mean if _cache_has_gained_pooling(model.source.folder, folder) else by_file
        else:
            model.config = max((by_file, by_mean), key=lambda config: _match(part, config, term, texts))


def _match(part: Scorer, config: EncoderConfig, term: HeadTerm, texts: list[str]) -> float:
    """A head's first centres are the embeddings of its labels' names. This is 1 if the config gives them again."""
    part.model.config, fields = config, part.task.fields
    rows = part.strategy([Example(dict.fromkeys(fields, "") | {fields[0]: text}) for text in texts[:8]])
    outputs = part.read(rows, ScoringOptions(precision="fp32", device="cpu"), lambda rows: None, states=True)
    embeddings = term.scaled(np.stack([output.states["states"] for output in outputs]))
    return 0.0 if term.centres is None else float(rbf_kernel(embeddings, term.centres).max(axis=1).mean())


def _cache_has_gained_pooling(snapshot: Path, run: Path) -> bool:
    """Whether the model came into the cache before the run was written, and its pooling file only after."""
    files = (snapshot / "config.json", run / MANIFEST, snapshot / POOLING_FILE)
    model, written, pooling = (file.lstat().st_mtime_ns for file in files)
    return model <= written < pooling

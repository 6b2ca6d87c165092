"""The run folder: `flagprompt.json` beside safetensors files. Replacing that one file commits a run."""

import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from flagprompt import __version__
from flagprompt.cloze import collate_strategy, head_strategy
from flagprompt.errors import FlagpromptError, located
from flagprompt.models import ClozeModel, HeadModel, Model
from flagprompt.options import ScoringOptions
from flagprompt.parallel.ranks import Ranks
from flagprompt.predictors.base import Predictor
from flagprompt.predictors.ensemble import Ensemble
from flagprompt.predictors.single import ModelPredictor
from flagprompt.storage import atomic, discard, sweep
from flagprompt.tasks import PVP, Task

FORMAT = 1
MANIFEST = "flagprompt.json"
_MODEL_FOLDER = r"^model-[0-9a-f]{12}$"
_ROWS_FILE = r"^rows-[0-9a-f]{12}\.safetensors$"


class StoredModel(msgspec.Struct, kw_only=True):
    kind: Literal["cloze", "head"]
    name: str  # what it was loaded from
    revision: str | None
    folder: Annotated[str, msgspec.Meta(pattern=_MODEL_FOLDER)] | None  # None for a frozen model on the hub
    input_form: Literal["cloze", "instruction"]


class StoredPart(msgspec.Struct, kw_only=True):
    model: Annotated[int, msgspec.Meta(ge=0)]
    pvp: PVP
    max_length: int
    calibration: list[float] | None


class Manifest(msgspec.Struct, kw_only=True):
    format: int
    task: Task
    models: list[StoredModel]
    parts: Annotated[list[StoredPart], msgspec.Meta(min_length=1)]  # several are an ensemble
    trained_rows: Annotated[str, msgspec.Meta(pattern=_ROWS_FILE)] | None
    training: dict[str, Any] | None
    versions: dict[str, str]


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other jobs out of a folder. The system frees the lock if the process dies."""
    if folder.exists() and not folder.is_dir():
        raise FlagpromptError(f"{folder} is a file, not a folder")
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock", blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise FlagpromptError(f"another job is writing to {folder}") from None
    try:
        sweep(folder)
        yield
    finally:
        if is_new and [path.name for path in folder.iterdir()] == [".lock"]:
            discard(folder)
        lock.release()


def save_run(predictor: Predictor, folder: str | Path, overwrite: bool = False) -> None:
    path, ranks = Path(folder), Ranks.join(predictor.options)
    with ranks.main_holds(lambda: locked(path)):
        if ranks.on_main((path / MANIFEST).exists) and not overwrite:
            raise FlagpromptError(f"{folder} already holds a run; use another folder, or overwrite it")
        write_run(predictor, path, ranks)


def write_run(predictor: Predictor, folder: Path, ranks: Ranks) -> None:
    """Rank 0, which holds the lock, writes the run."""
    models = list({id(part.model): part.model for part in predictor.parts}.values())
    for model, name in zip(models, ranks.on_main(lambda: _write(predictor, models, folder)), strict=True):
        if name is not None:
            # The files that it was read from may have been those of the run that this one replaced.
            model.move_to(folder / name)


def _write(predictor: Predictor, models: list[Model], folder: Path) -> list[str | None]:
    """Returns each model's folder. New files get new names, so the previous run stays whole until the last step."""
    rows_file = _new_name("rows") + ".safetensors" if predictor.trained_rows else None
    manifest = Manifest(
        format=FORMAT,
        task=predictor.task,
        models=[_describe(model) for model in models],
        parts=[
            StoredPart(
                model=models.index(part.model),
                pvp=part.strategy.pvp,
                max_length=part.strategy.max_length,
                calibration=part.calibration,
            )
            for part in predictor.parts
        ],
        trained_rows=rows_file,
        training=predictor.training,
        versions={"flagprompt": __version__, **{name: version(name) for name in ("torch", "transformers")}},
    )
    encoded = msgspec.json.format(msgspec.json.encode(manifest)) + b"\n"
    written = {rows_file, *(stored.folder for stored in manifest.models)}
    try:
        for model, stored in zip(models, manifest.models, strict=True):
            if stored.folder is not None:
                with atomic(folder / stored.folder) as partial:
                    model.save(partial)
        if rows_file is not None:
            with atomic(folder / rows_file) as partial:
                save_file({"digests": np.array(sorted(predictor.trained_rows), dtype=np.int64)}, partial)
        with atomic(folder / MANIFEST) as partial:
            partial.write_bytes(encoded)
    except (OSError, SafetensorError) as error:
        for name in filter(None, written):
            discard(folder / name)
        raise FlagpromptError(f"the run can't be written to {folder}: {error}") from None
    for path in folder.iterdir():
        if re.match(f"{_MODEL_FOLDER}|{_ROWS_FILE}", path.name) and path.name not in written:
            discard(path)
    return [stored.folder for stored in manifest.models]


def _new_name(kind: str) -> str:
    return f"{kind}-{uuid.uuid4().hex[:12]}"


def _describe(model: Model) -> StoredModel:
    is_on_hub = model.source.revision is not None and model.trained_as is None
    return StoredModel(
        kind="head" if isinstance(model, HeadModel) else "cloze",
        name=model.source.name,
        revision=model.source.revision,
        folder=None if is_on_hub else _new_name("model"),
        input_form="instruction" if model.tokenizer.form.instruction else "cloze",
    )


def read_manifest(folder: Path) -> Manifest:
    with located(folder):
        if not (folder / MANIFEST).is_file():
            if (folder / "checkpoints").is_dir():
                raise FlagpromptError("its training didn't finish; run the same command again with --resume")
            raise FlagpromptError(
                f"it is not a run: it has no {MANIFEST}" if folder.is_dir() else "there is no such folder"
            )
        try:
            content = msgspec.json.decode((folder / MANIFEST).read_bytes(), type=dict[str, Any])
            if content.get("format") != FORMAT:
                raise FlagpromptError(
                    f"it has format {content.get('format')}, and this flagprompt reads format {FORMAT}"
                )
            manifest = msgspec.convert(content, Manifest)
        except msgspec.DecodeError as error:
            raise FlagpromptError(f"its {MANIFEST} is damaged: {error}") from None
        if any(part.model >= len(manifest.models) for part in manifest.parts):
            raise FlagpromptError(f"its {MANIFEST} is damaged: a part names a model that is not listed")
        return manifest


def load_run(folder: str | Path, options: ScoringOptions | None = None, max_length: int | None = None) -> Predictor:
    """Open a run. `max_length` replaces the limit that it was saved with."""
    folder, options = Path(folder), options or ScoringOptions()
    manifest = read_manifest(folder)
    task = manifest.task
    models = [_load_model(stored, folder, task) for stored in manifest.models]
    parts = []
    for part in manifest.parts:
        model, limit = models[part.model], max_length or part.max_length
        if isinstance(model, HeadModel):
            strategy = head_strategy(task, model.tokenizer, limit)
        else:
            strategy = collate_strategy(task, model.tokenizer, part.pvp, limit)
        parts.append(
            ModelPredictor(task=task, options=options, model=model, strategy=strategy, calibration=part.calibration)
        )
    predictor = parts[0] if len(parts) == 1 else Ensemble(task=task, options=options, members=parts)
    predictor.training = manifest.training
    if manifest.trained_rows is not None:
        try:
            predictor.trained_rows = frozenset(load_file(folder / manifest.trained_rows)["digests"].tolist())
        except (OSError, SafetensorError, KeyError):
            raise FlagpromptError(f"{folder}: its {manifest.trained_rows} is missing or damaged") from None
    return predictor


def _load_model(stored: StoredModel, folder: Path, task: Task) -> Model:
    if stored.folder is None:
        return ClozeModel.from_pretrained(stored.name, revision=stored.revision, input_form=stored.input_form)
    if not (folder / stored.folder).is_dir():
        raise FlagpromptError(f"{folder}: its weights, in {stored.folder}, are missing")
    if stored.kind == "head":
        return HeadModel.from_pretrained(folder / stored.folder, task, trained=True)
    return ClozeModel.from_pretrained(folder / stored.folder, input_form=stored.input_form)

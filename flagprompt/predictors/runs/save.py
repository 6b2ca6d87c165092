"""Writes a run folder: `flagprompt.json` beside safetensors files. Replacing that one file commits a run."""

import re
import uuid
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar, Protocol

import msgspec
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

from flagprompt import __version__
from flagprompt.cloze import CollateStrategy
from flagprompt.errors import FlagpromptError
from flagprompt.models import EncoderModel
from flagprompt.models.soft_verbalizer_model import SoftVerbalizerModel
from flagprompt.options import ScoringOptions
from flagprompt.parallel.ranks import Ranks
from flagprompt.predictors.runs.manifest import (
    FORMAT,
    MANIFEST,
    MODEL_FOLDER,
    TENSOR_FILE,
    Manifest,
    StoredHead,
    StoredModel,
    StoredPart,
    read_manifest,
)
from flagprompt.predictors.temperature import Temperature
from flagprompt.predictors.training_record import TrainingRecord
from flagprompt.tasks import Task
from flagprompt.utils.storage import Output, atomic, discard, locked

# While a run is written, this lists the names that are its own and the previous run's, for a job that is killed.
_JOURNAL = ".flagprompt-journal"


class SavablePart(Protocol):
    """What a run stores of a `Scorer`."""

    is_exported: ClassVar[bool]
    model: Any
    strategy: CollateStrategy
    calibration: list[float] | None


class Savable(Protocol):
    """What a run stores of a `Predictor`. Every predictor has it, so the writer needn't know their kinds."""

    task: Task
    options: ScoringOptions
    temperature: Temperature | None
    training: TrainingRecord | None
    trained_rows: frozenset[int]

    @property
    def parts(self) -> Sequence[SavablePart]: ...

    def stored_head(self) -> tuple[list[list[int]], dict[str, NDArray[Any]]] | None: ...


def save_run(predictor: Savable, folder: str | Path, overwrite: bool = False) -> None:
    """Write a predictor as a run folder, which `load_run` opens. `predictor.save(folder)` does the same.

    The write is atomic: if the job is killed, the folder still holds the previous run, whole. A frozen model from the
    hub is stored by its name and revision, and is not copied.

    Args:
        predictor: Any `Predictor`.
        folder: Where to write. Any other files there are left alone.
        overwrite: Replace a run that the folder already holds.

    Raises:
        FlagpromptError: If the folder holds a run and `overwrite` is off, another job is writing there, or the write
            fails.

    Examples:
        >>> from pathlib import Path
        >>> from flagprompt import save_run, zero_shot
        >>> save_run(zero_shot("examples/tickets/task.toml"), "run")
        >>> Path("run/flagprompt.json").is_file()
        True
    """
    path, ranks = Path(folder), Ranks.join(predictor.options)
    # The folder may hold the user's files, since a run's have new names. Only another run needs `overwrite`.
    ranks.on_main(lambda: Output(path, overwrite=True, is_folder=True))
    with ranks.main_holds(lambda: locked(path)):
        if ranks.on_main((path / MANIFEST).exists) and not overwrite:
            raise FlagpromptError(f"{folder} already holds a run; use another folder, or overwrite it")
        write_run(predictor, path, ranks)


def write_run(predictor: Savable, folder: Path, ranks: Ranks, *, from_scratch_files: bool = False) -> None:
    """Write the run from rank 0, which must hold the folder's lock. Every rank calls this.

    With `from_scratch_files`, the models were read from temporary files, so they read from the run from now on.
    """
    models = list({id(part.model): part.model for part in predictor.parts}.values())
    names = ranks.on_main(lambda: _write(predictor, models, folder))
    for model, name in zip(models, names, strict=True):
        # A model that still has its own files keeps to them, since a later save may replace this copy.
        if name is not None and (from_scratch_files or not ranks.on_main(model.has_files)):
            model.move_to(folder / name)


def _write(predictor: Savable, models: list[Any], folder: Path) -> list[str | None]:
    """Write the files, and give the name of each model's folder.

    New files get new names, so the previous run stays whole until the manifest is replaced.
    """
    rows_file, head, tensors = None, None, {}
    if predictor.trained_rows:
        rows_file = _new_name("rows") + ".safetensors"
        tensors[rows_file] = {"digests": np.array(sorted(predictor.trained_rows), dtype=np.int64)}
    if (stored_head := predictor.stored_head()) is not None:
        extractors, head_tensors = stored_head
        head = StoredHead(file=_new_name("head") + ".safetensors", extractors=extractors)
        tensors[head.file] = head_tensors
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
        head=head,
        temperature=predictor.temperature,
        quantization="nf4" if predictor.options.quantization == "nf4" else None,
        is_exported=predictor.parts[0].is_exported,
        trained_rows=rows_file,
        training=None if predictor.training is None else dict(predictor.training),
        versions={"flagprompt": __version__, **{name: version(name) for name in ("torch", "transformers")}},
    )
    encoded = msgspec.json.format(msgspec.json.encode(manifest)) + b"\n"
    previous = _previous_files(folder)
    own = previous | manifest.files | _journalled(folder)
    try:
        with atomic(folder / _JOURNAL) as partial:
            partial.write_text("\n".join(sorted(own)))
        for model, stored in zip(models, manifest.models, strict=True):
            if stored.folder is not None:
                with atomic(folder / stored.folder) as partial:
                    model.save(partial)
        for name, arrays in tensors.items():
            with atomic(folder / name) as partial:
                save_file(arrays, partial)
        with atomic(folder / MANIFEST) as partial:
            partial.write_bytes(encoded)
    except Exception as error:  # for a full disk, the tokenizers library raises a bare one
        _discard_all(folder, own - previous)
        raise FlagpromptError(f"the run can't be written to {folder}: {error}") from None
    # An adapter may stand on the weights of the run that it replaces.
    bases = [model.source.folder for model in models if model.adapter is not None]
    _discard_all(folder, {name for name in own - manifest.files if (folder / name).resolve() not in bases})
    return [stored.folder for stored in manifest.models]


def _previous_files(folder: Path) -> set[str]:
    """The files of the run that is there. A name alone can't tell: model-202401011200 may be the user's."""
    with suppress(FlagpromptError):
        return read_manifest(folder).files
    return set()


def _journalled(folder: Path) -> set[str]:
    """The files that a killed save left behind."""
    names = (folder / _JOURNAL).read_text(errors="replace").split() if (folder / _JOURNAL).is_file() else []
    return {name for name in names if re.match(f"{MODEL_FOLDER}|{TENSOR_FILE}", name)}


def _discard_all(folder: Path, names: set[str]) -> None:
    for name in names:
        discard(folder / name)
    (folder / _JOURNAL).unlink(missing_ok=True)


def _new_name(kind: str) -> str:
    return f"{kind}-{uuid.uuid4().hex[:12]}"


def _describe(model: Any) -> StoredModel:
    is_on_hub = model.source.revision is not None and model.trained_as is None and model.adapter is None
    is_under_adapter = model.adapter is not None and model.source.revision is None
    return StoredModel(
        kind=model.kind,
        name=str(model.source.folder) if is_under_adapter else model.source.name,
        revision=model.source.revision,
        folder=None if is_on_hub else _new_name("model"),
        input_form="instruction" if model.tokenizer.form.instruction else "cloze",
        adapter=model.adapter,
        tokenizer=str(model.tokenizer_path) if model.adapter and model.tokenizer_path else None,
        checksum=model.adapter and model.files_checksum,
        encoder=model.config if isinstance(model, EncoderModel) else None,
        legacy_frame=model.tokenizer.form.legacy_frame,
        soft_verbalizer=isinstance(model, SoftVerbalizerModel),
    )

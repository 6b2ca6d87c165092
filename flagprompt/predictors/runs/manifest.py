"""`flagprompt.json`, which says what a run folder holds."""

from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from flagprompt.errors import FlagpromptError, located
from flagprompt.options import Adapter
from flagprompt.predictors.temperature import Temperature
from flagprompt.tasks import PVP, Task
from flagprompt.utils.encoder_config import EncoderConfig

FORMAT = 3
MANIFEST = "flagprompt.json"
MODEL_FOLDER = r"^model-[0-9a-f]{12}$"
TENSOR_FILE = r"^(rows|head)-[0-9a-f]{12}\.safetensors$"

_Index = Annotated[int, msgspec.Meta(ge=0)]
_TensorFile = Annotated[str, msgspec.Meta(pattern=TENSOR_FILE)]


class StoredModel(msgspec.Struct, kw_only=True):
    """One of a run's models: where its weights are, and how to load them."""

    kind: Literal["cloze", "head", "encoder"]
    name: str  # what it was loaded from
    revision: str | None
    folder: Annotated[str, msgspec.Meta(pattern=MODEL_FOLDER)] | None  # None for a frozen model on the hub
    input_form: Literal["cloze", "instruction"]
    adapter: Adapter | None = None  # if set, `folder` has only its weights, and `name` is the model under it
    tokenizer: str | None = None  # the path of that model's tokenizer, if it is not its own
    checksum: str | None = None  # of that model's files
    fingerprint: str | None = None  # format 1 has this of them instead: see `sampled_fingerprint`
    encoder: EncoderConfig | None = None  # what an encoder does. Format 1 doesn't say: see `legacy_encoders`
    legacy_frame: bool = False  # see `InputForm`
    soft_verbalizer: bool = False  # a cloze model's weights include a vector for each label


class StoredPart(msgspec.Struct, kw_only=True):
    """One scorer: the index of its model, and its pattern."""

    model: _Index
    pvp: PVP
    max_length: Annotated[int, msgspec.Meta(ge=1)]
    calibration: list[float] | None


class StoredHead(msgspec.Struct, kw_only=True):
    """The stacked head of an auto run."""

    file: _TensorFile
    # For each feature extractor, its indices in the manifest's `parts`.
    extractors: list[Annotated[list[_Index], msgspec.Meta(min_length=1, max_length=2)]] = msgspec.field(name="views")


class Manifest(msgspec.Struct, kw_only=True):
    """The content of `flagprompt.json`. The attributes' names, here and in the classes above, are its keys."""

    format: int
    task: Task
    models: list[StoredModel]
    parts: Annotated[list[StoredPart], msgspec.Meta(min_length=1)]  # several, with no head, are an ensemble
    head: StoredHead | None = None
    temperature: Temperature | None = None
    quantization: Literal["nf4"] | None = None  # of its models' weights, when it was fitted
    is_exported: bool = False  # each model folder holds an ONNX graph
    trained_rows: _TensorFile | None  # their folded digests, or from format 1, their exact ones
    training: dict[str, Any] | None
    versions: dict[str, str]

    @property
    def files(self) -> set[str]:
        """The names of the run's own files and folders, besides this one."""
        names = [self.trained_rows, self.head.file if self.head else None, *(model.folder for model in self.models)]
        return set(filter(None, names))


def read_manifest(folder: Path) -> Manifest:
    """Read and check a run's manifest, in any format so far."""
    with located(folder):
        if not (folder / MANIFEST).is_file():
            if (folder / "checkpoints").is_dir():
                raise FlagpromptError("its training didn't finish; run the same command again with --resume")
            raise FlagpromptError(
                f"it is not a run: it has no {MANIFEST}" if folder.is_dir() else "there is no such folder"
            )
        try:
            content = msgspec.json.decode((folder / MANIFEST).read_bytes(), type=dict[str, Any])
            if content.get("format") not in range(1, FORMAT + 1):
                raise FlagpromptError(
                    f"it has format {content.get('format')}, and this flagprompt reads formats 1 to {FORMAT}"
                )
            manifest = msgspec.convert(content, Manifest)
        except (msgspec.DecodeError, RecursionError) as error:
            raise FlagpromptError(f"its {MANIFEST} is damaged: {error}") from None
        if any(part.model >= len(manifest.models) for part in manifest.parts):
            raise FlagpromptError(f"its {MANIFEST} is damaged: a part names a model that is not listed")
        if any(part.calibration and len(part.calibration) != len(manifest.task.labels) for part in manifest.parts):
            raise FlagpromptError(f"its {MANIFEST} is damaged: a calibration doesn't fit the labels")
        if manifest.head and any(max(indices) >= len(manifest.parts) for indices in manifest.head.extractors):
            raise FlagpromptError(f"its {MANIFEST} is damaged: the head names a part that is not listed")
        if manifest.format == 1:
            for model in manifest.models:
                model.legacy_frame = True
        return manifest

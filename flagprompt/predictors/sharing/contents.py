"""What leaves the machine when a run is pushed: its own files, less local paths, and what they hold of the rows."""

import re
from pathlib import Path, PureWindowsPath
from typing import Any

import msgspec
from safetensors import SafetensorError, safe_open

from flagprompt.errors import FlagpromptError, require
from flagprompt.predictors.onnx.requirements import runtime_requirements
from flagprompt.predictors.runs.manifest import MANIFEST, Manifest
from flagprompt.utils.reporting import counted

REQUIREMENTS = "requirements-flagprompt.txt"
# How a path opens if it can't be a hub name. Only a revision gives a hub name a second slash.
_LOCAL_PATH = re.compile(r"/|[~.][\w.-]*/|[A-Za-z]:/|.*\\|[^@/]*/[^@/]*/")
# Under these keys a manifest has text that only looks like a path, as a label may, or that predictions depend on.
_VERBATIM = {"pvp", "pattern", "encoder", "targets", "label", "predicted", "text_column", "label_column"}
_VERBATIM |= {"place", "revision"}
# No run needs these. peft and other libraries write a README.md beside weights, with paths and even rows in it.
_NOT_SENT = re.compile(r"/\.|\.md$")


def own_files(folder: Path, manifest: Manifest) -> dict[str, Path | bytes]:
    """Each file to upload, by its path in the run. Checkpoints and whatever else the folder holds are left out."""
    for model in manifest.models:
        if model.adapter is not None and (model.revision is None or model.tokenizer is not None):
            raise FlagpromptError(
                f"its adapter needs {model.tokenizer or model.name}, which is on this machine and not in the run; "
                "push what `flagprompt export --merge` makes of it, or train on a model that is on the hub"
            )
    files: dict[str, Path | bytes] = {MANIFEST: _manifest_without_paths(folder)}
    for name in sorted(manifest.files):
        paths = filter(Path.is_file, [folder / name, *sorted((folder / name).rglob("*"))])
        visible = {key: path for path in paths if not _NOT_SENT.search(key := path.relative_to(folder).as_posix())}
        if not visible:
            raise FlagpromptError(f"its {name} is missing")
        files |= {key: _graph_without_paths(path) if path.suffix == ".onnx" else path for key, path in visible.items()}
    return files | ({REQUIREMENTS: runtime_requirements().encode()} if manifest.is_exported else {})


def _manifest_without_paths(folder: Path) -> bytes:
    """It is edited as JSON, so that it stays in the format that it was written in."""
    content = msgspec.json.decode((folder / MANIFEST).read_bytes())
    content = {key: value if key == "task" else _without_paths(value) for key, value in content.items()}
    return msgspec.json.format(msgspec.json.encode(content)) + b"\n"


def _without_paths(value: Any) -> Any:
    """/home/ann/models/bert becomes .../bert, which can't be taken for a hub name."""
    if isinstance(value, dict):
        return {key: item if key in _VERBATIM else _without_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_paths, value))
    is_path = isinstance(value, str) and _LOCAL_PATH.match(value)
    return f".../{PureWindowsPath(value).name}" if is_path else value  # that class knows both kinds of slash


def _graph_without_paths(path: Path) -> bytes:
    """torch notes on each node the stack trace that made it. The weights are in a file of their own."""
    ir, passes = require("onnx_ir", "onnx"), require("onnx_ir.passes.common", "onnx")
    try:
        return ir.to_proto(passes.ClearMetadataAndDocStringPass()(ir.load(path)).model).SerializeToString()
    except Exception:  # protobuf's errors share no base with its own
        raise FlagpromptError(f"its {path.parent.name}/{path.name} is damaged") from None


def holdings(folder: Path, manifest: Manifest) -> list[str]:
    """What the run holds of the user's rows, most revealing first."""
    pvps = [*manifest.task.pvps, *(part.pvp for part in manifest.parts)]
    shown = {tuple(sorted(row.fields.items())) for pvp in pvps for row in pvp.demonstrations}
    lengths = {name: _lengths(folder / name) for name in manifest.files if name.endswith(".safetensors")}
    heads = [tensors for name, tensors in lengths.items() if name.startswith("head-")]
    centres = max((count for head in heads for key, count in head.items() if key.endswith("/centres")), default=0)
    places = any(key.endswith("/origins") for head in heads for key in head)
    suspects = len((manifest.training or {}).get("mislabelled") or ())
    hashes = lengths.get(manifest.trained_rows or "", {}).get("digests", 0)
    models = sum(model.folder is not None for model in manifest.models)
    held = {
        f"the full text and label of {counted(len(shown), 'row')}, as demonstrations": shown,
        f"embeddings or hidden states of up to {counted(centres, 'row')} or parts of rows, labelled or not, from which "
        "much of their text can be recovered, and a head that gives their labels": centres,
        "the file names, line numbers and labels of training rows": places,
        f"the file name, line number and label of {counted(suspects, 'row')} that may be mislabelled": suspects,
        "a head that was fitted to the rows": heads and not centres and hashes,
        f"the weights of {counted(models, 'model')}; a model that was trained on rows can memorise them": models,
        f"hashes of {counted(hashes, 'row')}, which let anyone check whether a given text was among them": hashes,
        "the names of the task, its columns, labels and models, with its patterns, settings and scores": True,
    }
    return [words for words, is_held in held.items() if is_held]


def _lengths(path: Path) -> dict[str, int]:
    """The first dimension of each tensor in a file."""
    try:
        with safe_open(path, "numpy") as file:
            return {key: next(iter(file.get_slice(key).get_shape()), 1) for key in file.keys()}  # noqa: SIM118
    except SafetensorError:
        raise FlagpromptError(f"its {path.name} is damaged") from None

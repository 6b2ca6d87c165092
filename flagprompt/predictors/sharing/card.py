"""Writes a run's model card from its manifest. The user's own words are set as code, so none becomes markup."""

import re
from collections.abc import Iterable, Sequence

from flagprompt.io.cells import as_text
from flagprompt.predictors.runs.manifest import Manifest
from flagprompt.predictors.sharing.contents import REQUIREMENTS
from flagprompt.utils.reporting import counted, printable

CARD = "README.md"
_MOST_LISTED = 100


def model_card(repo: str, manifest: Manifest, holdings: Sequence[str]) -> str:
    """Markdown under the YAML metadata by which the hub files a model. It quotes no row."""
    from huggingface_hub import ModelCardData

    on_hub = sorted({model.name for model in manifest.models if model.revision is not None})
    metadata = ModelCardData(
        library_name="flagprompt",
        pipeline_tag="text-classification",
        tags=["flagprompt", *["onnx"] * manifest.is_exported],
        base_model=on_hub or None,
    )
    use = f"```sh\nflagprompt predict --run {repo} --data rows.csv\nflagprompt serve --run {repo}\n```\n\n"
    use += f'```python\nfrom flagprompt import load_run\n\npredictor = load_run("{repo}")\n```'
    if manifest.is_exported:
        use += f"\n\nThis is an ONNX export, which needs no torch. `{REQUIREMENTS}` lists what it does need."
    if manifest.quantization:
        use += f"\n\nIt scores with its weights in {manifest.quantization}, which needs the extra `quantization`."
    sections = {
        "Use": use,
        "Task": _bullets(_task(manifest)),
        "Models": _bullets(_models(manifest)),
        "Results": _bullets(_results(manifest)) or "The run records no evaluation.",
        "What it holds of its authors' rows": _bullets(f"{line[0].upper()}{line[1:]}." for line in holdings),
    }
    versions = ", ".join(_code(f"{name} {version}") for name, version in manifest.versions.items())
    opening = f"---\n{metadata.to_yaml()}\n---\n\n# {_code(repo)}\n\nA text classifier, made with {versions}.\n"
    return opening + "".join(f"\n## {title}\n\n{body}\n" for title, body in sections.items())


def _task(manifest: Manifest) -> list[str]:
    task = manifest.task
    lines = [f"Name: {_code(task.name)}", f"Kind: {task.kind}", f"Fields: {_listed(task.fields)}"]
    lines += [f"Description: {_code(task.description)}"] * bool(task.description)
    lines += [f"Labels: {_listed(task.labels)}"] * bool(task.labels)
    return lines + (["Range: {:g} to {:g}".format(*task.range)] if task.range else [])


def _models(manifest: Manifest) -> list[str]:
    lines = []
    for index, model in enumerate(manifest.models):
        line = _code(model.name) + (f" at {_code(model.revision[:12])}" if model.revision else "")
        if model.adapter is not None:
            line += f", under the {model.adapter.kind} adapter in `{model.folder}`"
        else:
            line += ", frozen" if model.folder is None else ", with its weights stored here"
        patterns = dict.fromkeys(part.pvp.pattern for part in manifest.parts if part.model == index)
        lines.append(line + (f". It reads {_listed(list(patterns))}" if model.kind == "cloze" and patterns else ""))
    return lines


def _results(manifest: Manifest) -> list[str]:
    training, lines = manifest.training or {}, []
    if estimate := training.get("estimate"):
        figures = "{value:.2f} (95% interval {low:.2f} to {high:.2f})".format(**estimate)
        lines.append(f"{_code(estimate['metric'])}: {figures}, cross-validated on {counted(estimate['rows'], 'row')}")
    if dev := training.get("dev"):
        rows = counted(dev["examples"], "dev row")
        rows += f", {dev['trained_on']:,} of which it was trained on" if dev.get("trained_on") else ""
        # A metric that was not a number is stored as null.
        lines += [
            f"{_code(name)}: {value:.4f} on {rows}" for name, value in dev["metrics"].items() if value is not None
        ]
    return lines


def _bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)


def _listed(items: Sequence[object]) -> str:
    more = f" and {len(items) - _MOST_LISTED:,} more" if len(items) > _MOST_LISTED else ""
    return ", ".join(map(_code, items[:_MOST_LISTED])) + more


def _code(value: object) -> str:
    """A code span on one line, between more backticks than it holds in a row."""
    text = printable(as_text(value))
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {text} {fence}" if "`" in text or not text else f"`{text}`"

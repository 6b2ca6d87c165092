"""Opens a file or a folder as a table, whatever its format."""

import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import islice
from pathlib import Path
from tempfile import NamedTemporaryFile

from flagprompt.errors import FlagpromptError, first_line, located
from flagprompt.io.cells import Row, Table
from flagprompt.io.delimited import read_delimited
from flagprompt.io.header import Expected
from flagprompt.io.json_rows import flattened, read_json
from flagprompt.io.text_files import TextFile
from flagprompt.io.workbooks import read_workbook
from flagprompt.options import FileOptions
from flagprompt.utils.reporting import as_flag, log

STANDARD_INPUT = Path("-")
_SUFFIXES = dict.fromkeys([".xlsx", ".xlsm", ".xls", ".ods"], "a workbook") | {".parquet": "Parquet"}
_SUFFIXES |= dict.fromkeys([".json", ".jsonl", ".ndjson"], "JSON") | dict.fromkeys([".csv", ".tsv"], "separated text")
_SIGNATURES = {b"PK\x03\x04": "a workbook", b"\xd0\xcf\x11\xe0": "a workbook", b"PAR1": "Parquet"}
# The formats that have a use for each option.
_USERS = {
    "sheet": ("a workbook", "JSON"),
    "encoding": ("separated text", "JSON", "fastText", "a folder"),
    "separator": ("separated text",),
    "header_row": ("separated text", "a workbook"),
}
_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__([^\s,]+),?")


def name_of(path: Path) -> str:
    return "standard input" if path == STANDARD_INPUT else str(path)


def read_table(path: Path, expected: Expected, options: FileOptions) -> Table:
    try:
        if path != STANDARD_INPUT and (path.is_file() or path.is_dir()):
            return _read(path, name_of(path), expected, options)
        copy = NamedTemporaryFile(suffix=path.suffix)  # noqa: SIM115
        with nullcontext(sys.stdin.buffer) if path == STANDARD_INPUT else path.open("rb") as pipe:
            shutil.copyfileobj(pipe, copy)
        copy.flush()
        return replace(_read(Path(copy.name), name_of(path), expected, options), copy=copy)
    except OSError as error:
        raise FlagpromptError(error.strerror or first_line(error)) from None


def options_for(paths: Sequence[Path], options: FileOptions, *others: Sequence[Path] | None) -> FileOptions:
    """Where one set of options serves several files: those for `paths`, less any that only the others can use."""

    def can_use(files: Sequence[Path] | None, name: str) -> bool:
        formats = {_SUFFIXES.get(file.suffix.lower(), "separated text") for file in files or ()}
        return "a workbook" in formats if name == "sheet" else not formats.isdisjoint(_USERS[name])

    theirs = [name for name in _USERS if not can_use(paths, name) and any(can_use(files, name) for files in others)]
    return replace(options, **dict.fromkeys(theirs))  # type: ignore[arg-type]


def refuse_unused(options: FileOptions, format: str) -> None:
    for name in (name for name, users in _USERS.items() if getattr(options, name) is not None and format not in users):
        raise FlagpromptError(f"{format} has no use for {as_flag(name)}")


def _read(path: Path, name: str, expected: Expected, options: FileOptions) -> Table:
    if path.is_dir():
        refuse_unused(options, "a folder")
        return _read_folder(path, options.encoding)
    with path.open("rb") as file:
        format = _SIGNATURES.get(signature := file.read(4)) or _SUFFIXES.get(path.suffix.lower(), "separated text")
    if signature.startswith(b"\x1f\x8b"):
        raise FlagpromptError("the file is compressed; unpack it, or pipe it in through zcat")
    if format in ("a workbook", "Parquet"):
        refuse_unused(options, format)
        return _read_parquet(path, expected) if format == "Parquet" else read_workbook(path, expected, options)
    text = _text_file(path, name, options.encoding)
    with text.open() as opened:
        start = opened.read(4096)
    format = (
        "JSON"
        if re.match(r'\s*+(\[\s*+)?\{\s*+"', start)
        else "fastText"
        if _FASTTEXT_LABEL.match(start.lstrip())
        else format
    )
    refuse_unused(options, format)
    if format == "fastText":
        return Table(format, ["text", "label"], lambda: _fasttext_rows(text))
    if format == "JSON":
        return read_json(text, expected, options.sheet)
    return read_delimited(text, path.suffix.lower(), expected, options)


def _text_file(path: Path, name: str, encoding: str | None) -> TextFile:
    text = TextFile(path, encoding)
    if text.is_guess:
        log.info("reading %s as %s; if its letters come out wrong, name another with --encoding", name, text.encoding)
    return text


def _fasttext_rows(text: TextFile) -> Iterator[Row]:
    for number, line in enumerate(text.lines(), 1):
        if line.strip():
            labels = _FASTTEXT_LABEL.findall(line)
            label = labels if len(labels) > 1 else "".join(labels)
            yield Row(f"line {number}", {"text": _FASTTEXT_LABEL.sub("", line).strip(), "label": label})


def _read_folder(folder: Path, encoding: str | None) -> Table:
    """Each file is a text, and its subfolder's name is its label."""
    names = sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    names = [name for name in names if not any(part.startswith(".") for part in name.parts)]
    for name in (name for name in names if len(name.parts) > 2 or name.suffix.lower() in _SUFFIXES):
        raise FlagpromptError(f"a folder needs a subfolder of text files for each label, and this one has {name}")
    files = {name: _text_file(folder / name, str(folder / name), encoding) for name in names}

    def rows() -> Iterator[Row]:
        for name, file in files.items():
            with located(name):
                text = "".join(file.lines()).removesuffix("\n")
            yield Row(f"file {name}", {"file": str(name), "text": text, "label": name.parent.name})

    return Table("a folder of texts", ["file", "text", "label"], rows)


def _read_parquet(path: Path, expected: Expected) -> Table:
    from pyarrow import ArrowException, parquet

    def rows() -> Iterator[Row]:
        try:
            with parquet.ParquetFile(path) as file:
                found = (row for batch in file.iter_batches(batch_size=1024) for row in batch.to_pylist())
                for number, cells in enumerate(found, 1):
                    yield Row(f"row {number}", cells if expected.keep_nested else flattened(cells))
        except (ArrowException, OSError) as error:
            raise FlagpromptError(f"can't be read as Parquet: {first_line(error)}") from None

    return Table("Parquet", list(dict.fromkeys(name for row in islice(rows(), 1024) for name in row.cells)), rows)

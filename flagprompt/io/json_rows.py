"""Reads JSON lines, and JSON documents in the layouts that docs/files.md lists."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import ijson

from flagprompt.errors import FlagpromptError, first_line, listing, unknown
from flagprompt.io.cells import Row, Table, unique_names
from flagprompt.io.header import Expected
from flagprompt.io.text_files import TextFile, check_nesting
from flagprompt.utils import limits
from flagprompt.utils.reporting import counted

_BLOCK = 2**16
_DECODER = json.JSONDecoder(strict=False)
_STARTS = ("start_map", "start_array")
# Python writes these, and ijson refuses or garbles them: NaN, a number beyond 64 bits, half of a surrogate pair.
# People type tabs into strings.
_SUSPECTS = (b"NaN", b"Infinity", b"\t", b"0" * 19, b"\\ud", b"\\uD")
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_UNSAFE = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"|NaN|-?Infinity|[-+.eE\d]+', re.DOTALL)

Events = Iterator[tuple[str, Any]]


def read_json(file: TextFile, expected: Expected, key: str | None) -> Table:
    """`key` picks one of the lists in a file that has several."""
    with file.open() as text:
        first = text.readline(limits.ROW.most).strip()
    objects = partial(_lines if first.startswith("{") and first.endswith("}") else _document, file)
    found = objects()
    place, lone = next(found, ("", None))
    if not place.startswith("item") and lone and next(found, None) is None and (rows := _inner(lone, expected, key)):
        objects = partial(_numbered, rows)
    elif key is not None:
        raise FlagpromptError("it has only one list of rows; leave out --sheet")
    flatten = dict if expected.keep_nested else flattened
    return Table.of("JSON", lambda: (Row(place, flatten(_checked(place, row))) for place, row in objects()))


def flattened(row: dict[str, Any]) -> dict[str, Any]:
    """Inner keys become columns such as `data.text`."""
    if dict not in map(type, row.values()):
        return row
    cells: dict[str, Any] = {}
    for name, value in row.items():
        if type(value) is dict and value and list(value) != ["choices"]:
            cells |= {f"{name}.{key}": inner for key, inner in flattened(value).items()}
        else:
            cells[name] = value["choices"] if type(value) is dict and value else value
    if type(row.get("data")) is dict and type(row.get("annotations")) is list:
        with suppress(KeyError, TypeError, AttributeError):
            cells |= _label_studio_choices(row["annotations"])
    return cells


def _label_studio_choices(annotations: list[Any]) -> dict[str, Any]:
    """A column for each question. A row on which annotators disagree has no label, as in MNLI."""
    answers: dict[str, set[frozenset[str]]] = {}
    for result in (result for each in annotations if not each.get("was_cancelled") for result in each["result"]):
        if chosen := result["value"].get("choices"):
            answers.setdefault(f"annotations.{result.get('from_name', 'choice')}.label", set()).add(frozenset(chosen))
    agreed = {name: sorted(*given) for name, given in answers.items() if len(given) == 1}
    return {name: labels if len(labels) > 1 else labels[0] for name, labels in agreed.items()}


def _inner(lone: dict[str, Any], expected: Expected, key: str | None) -> list[Any] | None:
    """The rows inside a file's only object, unless that is itself a row."""
    values, kinds = list(lone.values()), set(map(type, lone.values()))
    lists = {name: rows for name, rows in _lists_of_objects(lone) if name != "schema.fields"}  # that one is pandas'
    if key is not None:
        if key not in lists:
            raise unknown("key with a list of rows", key, lists)
        return lists[key]
    has_text = any(type(value) is str and expected.is_text_name(name) for name, value in lone.items())
    rivals = [name for name, rows in lists.items() if not has_text or any(map(expected.is_text_name, rows[0]))]
    if (expected.keep_nested and any(map(expected.is_known_name, lone))) or (has_text and not rivals):
        return None
    if has_text or len(rivals) > 1:
        own = ", or if the object is itself the row, put it in [ ]" * has_text
        raise FlagpromptError(
            f"the rows could be under any of its keys ({listing(rivals)}); pick one with --sheet{own}"
        )
    if rivals:
        return lists[rivals[0]]
    if kinds == {list} and {"columns", "data"} <= lone.keys() and set(map(type, lone["data"])) == {list}:
        return [dict(zip(unique_names(lone["columns"]), row, strict=False)) for row in lone["data"]]
    if kinds == {list} and len(set(map(len, values))) == 1:
        return [dict(zip(lone, cells, strict=True)) for cells in zip(*values, strict=True)]
    if kinds == {dict} and all(value.keys() == values[0].keys() for value in values):
        is_by_row = any(map(expected.is_known_name, values[0])) or all(map(str.isdecimal, lone))
        return values if is_by_row else [{name: lone[name][row] for name in lone} for row in values[0]]
    return None


def _lists_of_objects(outer: dict[str, Any]) -> Iterator[tuple[str, list[Any]]]:
    for name, value in outer.items():
        if type(value) is dict:
            yield from ((f"{name}.{key}", rows) for key, rows in _lists_of_objects(value))
        elif type(value) is list and _are_objects(value):
            yield name, value


def _are_objects(values: list[Any]) -> bool:
    return bool(values) and all(type(value) is dict for value in values)


def _numbered(rows: list[Any]) -> Iterator[tuple[str, Any]]:
    return ((f"item {number}", row) for number, row in enumerate(rows, 1))


def _checked(place: str, row: Any) -> dict[str, Any]:
    if type(row) is not dict:
        raise FlagpromptError(f"{place} is not a JSON object")
    return row


def _lines(file: TextFile) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(file.lines(), 1):
        if line := line.strip("\ufeff \t\n"):
            try:
                row = _DECODER.decode(line)
            except json.JSONDecodeError as error:
                raise FlagpromptError(f"line {number} starts JSON that is not valid: {error.msg}") from None
            except RecursionError:
                raise limits.NESTING.passed_by(f"line {number}") from None
            except ValueError:
                raise FlagpromptError(f"line {number} has a number of thousands of digits") from None
            if line.count("[") + line.count("{") > limits.NESTING.most:
                check_nesting(row, f"line {number}")
            yield f"line {number}", row


def _document(file: TextFile) -> Iterator[tuple[str, Any]]:
    """A list's items, one at a time; or objects, one after another."""
    events, count = ijson.basic_parse(ijson.from_iter(_blocks(file)), use_float=True, multiple_values=True), 0
    try:
        for event in events:
            is_list = event[0] == "start_array"
            for kind, item in _items(events) if is_list else [event]:
                count += 1
                yield f"{'item' if is_list else 'object'} {count}", _value(kind, events, 1) if kind in _STARTS else item
    except (ijson.JSONError, json.JSONDecodeError) as error:
        raise FlagpromptError(f"the JSON is not valid after {counted(count, 'row')}: {first_line(error)}") from None


def _items(events: Events) -> Events:
    return iter(events.__next__, ("end_array", None))


def _value(start: str, events: Events, depth: int) -> Any:
    """The list or the object that the event `start` opened."""
    limits.NESTING.check(depth, "the file")
    if start == "start_array":
        return [_value(kind, events, depth + 1) if kind in _STARTS else item for kind, item in _items(events)]
    found = {}
    for _, key in iter(events.__next__, ("end_map", None)):
        kind, value = next(events)
        found[key] = _value(kind, events, depth + 1) if kind in _STARTS else value
    return found


def _blocks(file: TextFile) -> Iterator[bytes]:
    """The text as strict JSON in UTF-8, in blocks that split no string or number."""
    rest = ""
    with file.open() as text:
        while block := text.read(max(_BLOCK, len(rest))):
            rest += block
            unescaped = rest.replace("\\\\", "..").replace('\\"', "..")
            end = unescaped.rfind('"') + (unescaped.count('"') % 2 == 0)
            limits.ROW.check(len(rest) - end, "a value")
            if end:
                yield _strict(rest[:end])
            rest = rest[end:]
    yield _strict(rest)


def _strict(text: str) -> bytes:
    def mended(match: re.Match[str]) -> str:
        token = match[0]
        if token[0] == '"':
            return (
                json.dumps(_DECODER.decode(token).encode(errors="replace").decode())
                if "\\ud" in token.lower() or "\t" in token
                else token
            )
        return "null" if token[-1] in "Ny" else f'"{token}"' if re.fullmatch(r"-?\d{19,}", token) else token

    encoded = text.encode()
    is_safe = not any(map(encoded.translate(_DIGITS_AS_ZEROS).__contains__, _SUSPECTS))
    return encoded if is_safe else _UNSAFE.sub(mended, text).encode()

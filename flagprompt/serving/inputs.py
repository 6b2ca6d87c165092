"""Turns a request's body into a task's examples, and describes that body for OpenAPI."""

from dataclasses import replace
from typing import Any

import msgspec

from flagprompt.errors import FlagpromptError, listing, located
from flagprompt.tasks import Example, Task
from flagprompt.tasks.benchmarks.readers import READERS

JsonInput = str | dict[str, Any]


class _Body(msgspec.Struct, forbid_unknown_fields=True):
    inputs: list[JsonInput]


def decode_inputs(body: bytes) -> list[JsonInput]:
    """Raises `FlagpromptError` for JSON of the wrong shape, and a plain `ValueError` for what is not JSON."""
    try:
        return msgspec.json.decode(body, type=_Body).inputs
    except msgspec.ValidationError as error:
        expected = 'the body must be {"inputs": [...]}, with a text or an object for each row'
        raise FlagpromptError(f"{expected}: {error!s:.200}") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ValueError(f"the body is not valid JSON in UTF-8: {error!s:.200}") from None


def as_examples(task: Task, inputs: list[JsonInput]) -> list[Example]:
    """An example for each input, or several for a row of a benchmark that holds several questions."""
    examples = []
    for index, item in enumerate(inputs):
        with located(place := f"inputs[{index}]"):
            examples += [replace(example, place=place, cells={}) for example in _read(task, item)]
    return examples


def _read(task: Task, item: JsonInput) -> list[Example]:
    if isinstance(item, str):
        if not _is_one_text(task):
            raise FlagpromptError(f"expected an object with {listing(_keys(task))}, not a text")
        return [Example({task.fields[0]: item})]
    faults = [name for name in task.fields if not isinstance(item.get(name), str)]
    if not (faults or task.is_choice):
        return [Example({name: item[name] for name in task.fields})]
    if task.reader is None and faults:
        raise FlagpromptError(f"expected a text under {listing(map(repr, faults))}")
    # Choices, and a benchmark's own format, are read as a file's row is.
    try:
        examples = list(task.examples([item], with_labels=False))
    except FlagpromptError as error:
        raise FlagpromptError(str(error).removeprefix("the data").removeprefix(", row 0").lstrip(": ")) from None
    except RecursionError:
        raise FlagpromptError("it is nested too deeply") from None
    if not examples:  # the answers would no longer line up with the inputs
        raise FlagpromptError(f"it holds nothing to classify; expected an object with {listing(_keys(task))}")
    return examples


def _is_one_text(task: Task) -> bool:
    return len(task.fields) == 1 and not task.is_choice and task.reader is None


def _keys(task: Task) -> tuple[str, ...]:
    return READERS[task.reader].columns if task.reader else (*task.fields, *task.choices)


def body_schema(task: Task) -> dict[str, Any]:
    """The JSON Schema of a request, with an example."""
    keys, text = _keys(task), {"type": "string"}
    row: dict[str, Any] = {
        "type": "object",
        "properties": {key: text if key in task.fields and not task.reader else {} for key in keys},
        "required": list(keys if task.reader else (*task.fields, *task.choices[:2])),
    }
    is_one_text = _is_one_text(task)
    return {
        "type": "object",
        "properties": {"inputs": {"type": "array", "items": {"anyOf": [text, row]} if is_one_text else row}},
        "required": ["inputs"],
        "additionalProperties": False,
        "examples": [{"inputs": ["Your text." if is_one_text else {key: f"Your {key}." for key in keys}]}],
    }

"""A pattern that is filled once, with stand-ins, so that a row has only to put its texts in their places."""

from collections.abc import Sequence

from flagprompt.cloze.filling import fill
from flagprompt.cloze.tokenization.tokenizer import TokenizerAdapter
from flagprompt.tasks import Example
from flagprompt.tasks.pattern import Field, Part, literal


class Template:
    def __init__(self, parts: Sequence[Part], options: Sequence[str], tokenizer: TokenizerAdapter) -> None:
        self._fields = list(dict.fromkeys(part for part in parts if isinstance(part, Field)))
        slots: dict[Part, Part] = {field: Field(str(number)) for number, field in enumerate(self._fields)}
        numbered = [literal(part) if isinstance(part, str) else slots.get(part, part) for part in parts]
        stand_in = Example({str(number): f"{{{number}}}" for number in range(len(slots))})
        filled = fill(numbered, stand_in, [literal(option) for option in options], tokenizer)
        self._formats, self.blank = filled.texts, len(filled.before)

    def texts(self, example: Example) -> list[str] | None:
        """Each segment's text. None for a row that changes the spaces: one with an empty field, or with choices."""
        values = []
        for field in self._fields:
            text = field.filtered(example.fields.get(field.name, "").strip())
            if not text or text[-1].isspace():
                return None
            values.append(text)
        return None if example.choices else [each.format(*values) for each in self._formats]

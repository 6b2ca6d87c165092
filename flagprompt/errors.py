"""The one error that bad input raises, and helpers for wording it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from importlib import import_module
from types import ModuleType

_MOST_CHARACTERS = 200


class FlagpromptError(ValueError):
    """Something that the user can mend, such as a faulty file or an option that has no effect.

    Its message names the cause. The command line prints it with no traceback. It is a `ValueError`.

    Examples:
        >>> from flagprompt import load_task
        >>> try:
        ...     load_task("sst3")
        ... except FlagpromptError as error:
        ...     print(error)
        unknown task 'sst3' (did you mean ...
    """


@contextmanager
def located(place: object) -> Iterator[None]:
    """Put a place, such as a file's name, in front of any error raised inside."""
    try:
        yield
    except FlagpromptError as error:
        raise FlagpromptError(f"{place}: {error}") from None


def listing(items: Iterable[object], most: int = 30) -> str:
    names = [_brief(item) for item in items]
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def unknown(what: str, name: object, known: Iterable[object]) -> FlagpromptError:
    names, name = [_brief(item) for item in known], _brief(name) if isinstance(name, str) else name
    close = get_close_matches(_brief(name), names, n=1)
    hint = f" (did you mean {close[0]!r}?)" if close else ""
    return FlagpromptError(f"unknown {what} {_brief(repr(name))}{hint}; expected one of: {listing(names)}")


def _brief(item: object) -> str:
    text = str(item)
    return text if len(text) <= _MOST_CHARACTERS else text[: _MOST_CHARACTERS - 3] + "..."


def first_line(error: BaseException) -> str:
    """The gist of a library's error."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def require(module: str, extra: str) -> ModuleType:
    """Import what only one of the package's extras installs."""
    try:
        return import_module(module)
    except ModuleNotFoundError:
        raise FlagpromptError(f"this needs {module.partition('.')[0]}: pip install 'flagprompt[{extra}]'") from None

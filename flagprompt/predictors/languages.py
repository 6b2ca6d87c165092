"""Language identification, by which a run knows the rows that its models can't read."""

import re
import unicodedata
from collections.abc import Mapping, Sequence, Set
from functools import cache
from typing import Any

from flagprompt.tasks import Example

ENGLISH = frozenset({"en"})
# These count as English: the code for no language, and Nigerian Pidgin, which is what jumbled English is taken for.
_AS_ENGLISH = ENGLISH | {"zxx", "pcm"}
# Scientific English is taken for Latin.
_IGNORED = {"la"}
# By how much, in nats, a language must beat the known ones. Short texts and slang beat English by a little.
_MARGIN = 16
# What they beat it with is mostly a rare language. One that is widely written is likelier to begin with.
_WIDELY_WRITTEN, _MARGIN_IF_WIDELY_WRITTEN = {"de", "es", "fr", "it", "pt"}, 5
# A longer text is judged by three samples: its start, its middle and its end.
_SAMPLE_CHARACTERS = 150
# Addresses, handles, identifiers and numbers belong to no language.
_CODE = re.compile(r"(?<![!-~])[!-~]*?(?:[\d@_=/\\]|\w\.\w)[!-~]*", re.ASCII)
_STRETCHED = re.compile(r"(..?)\1{2,}")  # as in "sooooo" and "hahaha"
_LATIN_LETTER = re.compile("[A-Za-z\u00c0-\u024f\u1e00-\u1eff]")
_LEGACY_ENGLISH_MODELS = {"google/flan-t5-base", "sentence-transformers/all-mpnet-base-v2", "intfloat/e5-small-v2"}


def other_language(row: Example, known: Set[str] = ENGLISH) -> str | None:
    """The ISO 639 code of the row's language, if that is clearly none of the `known` ones."""
    words = [word for text in row.fields.values() for word in _words(text)]
    if not (letters := "".join(filter(str.isalpha, "".join(words)))):
        return None
    scores = _scores(words)
    # In bytes, since one Chinese character says as much as several letters.
    if len(_LATIN_LETTER.sub("", letters).encode()) > len(letters.encode()) / 2:
        scores = {language: score for language, score in scores.items() if language not in _AS_ENGLISH}
    best, rivals = max(scores, key=scores.__getitem__), (known | _AS_ENGLISH) & scores.keys()
    if best in rivals:
        return None
    if not rivals:
        return best
    # Capitalized words count half, as they may be names, which are foreign in any language's text.
    plain = _scores([words[0], *(word for word in words[1:] if not (word[0].isupper() and _LATIN_LETTER.match(word)))])
    margins = [max(each.values()) - max(each[language] for language in rivals) for each in (scores, plain)]
    if sum(margins) / 2 > _MARGIN:
        return best
    # A smaller lead mustn't come from names alone, or from ignoring Latin.
    is_likely = best in _WIDELY_WRITTEN and min(margins) > _MARGIN_IF_WIDELY_WRITTEN
    return best if is_likely and _ranking(words)[0][0] == best else None


def legacy_languages(models: Sequence[str], training: Mapping[str, Any] | None) -> frozenset[str] | None:
    """What a format-1 auto run reads, which it doesn't record: only English, if it picked English models itself."""
    settings = (training or {}).get("settings", {})
    # The settings list the models that were tried. With --model there is one, and without it there are several.
    is_named = "embedding_model" in settings or (len(set(settings.get("model", ()))) == 1 and "fast" not in settings)
    return ENGLISH if not is_named and _LEGACY_ENGLISH_MODELS.issuperset(models) else None


def _words(text: str) -> list[str]:
    text, size = text.strip(), _SAMPLE_CHARACTERS
    if len(text) > 3 * size:
        text = " ".join(text[start : start + size] for start in (0, (len(text) - size) // 2, len(text) - size))
    text = unicodedata.normalize("NFKC", text.lower() if text.isupper() else text)
    return _STRETCHED.sub(r"\1\1", _CODE.sub(" ", text)).split()


def _scores(words: list[str]) -> dict[str, float]:
    return {language: score for language, score in _ranking(words) if language not in _IGNORED}


def _ranking(words: list[str]) -> list[tuple[str, float]]:
    """Each language with its log-likelihood, the highest first, from a naive Bayes model of byte n-grams."""
    return _identifier().rank(f" {' '.join(words)} ")


@cache
def _identifier() -> Any:
    """One of our own, since a host program may have limited py3langid's shared one to a few languages."""
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE)

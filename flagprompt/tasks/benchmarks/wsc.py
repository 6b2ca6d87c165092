"""Spans in English text, for WSC: where a given span really is, and what else a pronoun could refer to."""

import re

from flagprompt.errors import FlagpromptError

_MOST_MENTIONS = 6
_DETERMINERS = "the a an his her their my your our its this that these those some".split()  # noqa: SIM905
_FUNCTION_WORDS = frozenset(
    _DETERMINERS
    + """i me you he him she it we us they them himself herself itself themselves myself self who whom whose which what
    when where why how there here and or but so because although though while since until if as than then now not no
    nor yet of in on at to for from with without by about above below under over into onto out up down off through
    across between behind before after during around near toward towards against along beside past upon away back is
    are was were be been being am has have had do does did can could will would shall should may might must very too
    just only also still again all any each every both more most much many such never always soon later once even
    said came went gave took got saw made told felt thought knew found left ran sat fell broke threw put kept won lost
    paid held let began""".split()  # noqa: SIM905
)
_WORD = re.compile(r"(?:Mrs?|Ms|Dr)\.|\w+(?:-\w+)*|['’]\w*|\S")


def find_span(text: str, span: str, word_index: int) -> tuple[int, int]:
    """The occurrence of `span` nearest to a word index. The files' spans differ in case, spacing and position."""
    expression = r"\s*".join(map(re.escape, re.findall(r"\w+|\S", span)))
    matches = list(re.finditer(rf"(?<!\w){expression}(?!\w)", text, re.IGNORECASE))
    matches = matches or list(re.finditer(expression, text, re.IGNORECASE))
    if not expression or not matches:
        raise FlagpromptError(f"the span {span!r} is not in the text")
    expected = sum(len(word) + 1 for word in text.split(" ")[:word_index])
    return min(matches, key=lambda match: abs(match.start() - expected)).span()


def mention(text: str, start: int, end: int) -> str:
    """A span as it would stand inside a sentence, with its determiner.

    The candidate and its rivals get the same form, so that a model can't tell them apart by it.
    """
    words = text[start:end].split()
    previous = text[:start].split()[-1:]
    if previous and previous[0].lower() in _DETERMINERS[:3] and words[0].lower() not in _DETERMINERS:
        words = previous + words
    if words[0].lower() in _DETERMINERS:
        words[0] = words[0].lower()
    return " ".join(words)


def other_mentions(text: str, candidate: str) -> list[str]:
    """Names and noun phrases that don't repeat the candidate, found by their shape alone. Never empty."""
    words = list(_WORD.finditer(text))
    phrases = [mention(text, words[first].start(), words[last].end()) for first, last in _phrases(words)]
    taken = _content(candidate)
    # A possessor (Pam, in "Pam's parents") is a rival, so only the words after it are taken.
    taken -= _content(candidate.rpartition("'")[0])
    rivals = [phrase for phrase in phrases if not _content(phrase) & taken]
    rivals = rivals or [word[0] for word in words if _is_content(word[0]) and word[0].lower() not in taken]
    return list(dict.fromkeys(rivals))[:_MOST_MENTIONS] or ["something else"]


def _phrases(words: list[re.Match[str]]) -> list[tuple[int, int]]:
    """First and last word of each run of capitalised words, and of up to two words after a determiner or `of`."""
    spans = []
    tokens = [word[0] for word in words] + ["."]
    index = 0
    while index < len(words):
        first = last = index
        opener = tokens[index].lower()
        if (opener in _DETERMINERS and opener != "that") or opener in ("of", "with"):
            while last - first < 2 and _is_content(tokens[last + 1]):
                if last > first and re.search(r"(ed|ly|ing)$", tokens[last + 1]):
                    break
                last += 1
            if last > first:
                spans.append((first + (opener not in _DETERMINERS), last))
        elif _is_name(tokens[index]) and not _is_sentence_adverb(tokens, index):
            while _is_name(tokens[last + 1]):
                last += 1
            spans.append((first, last))
        index = last + 1
    return spans


def _is_sentence_adverb(tokens: list[str], index: int) -> bool:
    """Whether a word has its capital only from opening a sentence: `Luckily,` or `Stretching her back`."""
    opens_sentence = tokens[index - 1] in '.!?"'  # the list ends with a full stop, which also serves index 0
    return opens_sentence and (tokens[index + 1] == "," or tokens[index].endswith("ing"))


def _is_content(word: str) -> bool:
    return word[0].isalpha() and word.lower() not in _FUNCTION_WORDS


def _is_name(word: str) -> bool:
    return word[0].isupper() and _is_content(word)


def _content(phrase: str) -> set[str]:
    return {word.lower() for word in _WORD.findall(phrase) if _is_content(word) and not word.endswith(".")}

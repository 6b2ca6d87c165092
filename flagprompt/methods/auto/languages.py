"""Language identification, which decides whether auto needs a multilingual encoder."""

from collections import Counter
from collections.abc import Sequence

from flagprompt.tasks import Example

# By how much, in nats, another language must beat English. Short texts and slang beat it by a little.
_MARGIN = 10
_LEAST_SHARE = 0.02
_CHARACTERS = 300
# These count as English: the code for no language, and Nigerian Pidgin, which is what jumbled English is taken for.
_AS_ENGLISH = ("zxx", "pcm")


def other_languages(examples: Sequence[Example]) -> dict[str, float]:
    """The share of the rows in each language other than English. Empty if together they are under 2%."""
    import py3langid

    counts: Counter[str] = Counter()
    for example in examples:
        ranking = py3langid.rank(" ".join(text[:_CHARACTERS] for text in example.fields.values()))
        (best, score), english = ranking[0], dict(ranking)["en"]
        if score - english > _MARGIN and best not in _AS_ENGLISH:
            counts[best] += 1
    if counts.total() < _LEAST_SHARE * len(examples):
        return {}
    return {language: count / len(examples) for language, count in counts.most_common()}

"""What auto's head can tell of a row: each model's own part of the scores, and the nearest training rows.

A kernel term keeps the training rows' features as its centres. So a run needs only each centre's place and label.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

import msgspec
import numpy as np

from flagprompt.predictors.base import Array, Scored, Scorer
from flagprompt.predictors.explaining.explanation import Evidence, Neighbour
from flagprompt.predictors.head import Features, Head, HeadTerm
from flagprompt.predictors.languages import other_language
from flagprompt.predictors.windows import Windowed
from flagprompt.tasks import Example, Label

_NEIGHBOURS = 3
# The features in which nearness means most come first.
_NEAR_IN = ("embedding", "context", "states", "difference")
# A file or a folder, and the position in it, such as ", line 3" or ", file spam/1.txt".
_PLACE = re.compile(r"(.*?)(, \w+ \d+|, file .*|)\Z", re.DOTALL)
# Each centre's row, or None for a label's name or an unlabeled row; and each row's place and label.
_Origins = tuple[list[int | None], list[tuple[str, Label | tuple[Label, ...]]]]


def record_origins(head: Head, rows: Sequence[Example], by_extractor: Sequence[Features]) -> None:
    """Note in one of the head's terms which of these training rows each centre is, by their features."""
    kernels = [name for name, term in head.terms.items() if term.centres is not None and _kind(name) in _NEAR_IN]
    if kernels:
        name = min(kernels, key=lambda name: (_NEAR_IN.index(_kind(name)), name))
        term, feature = head.terms[name], by_extractor[int(name.partition(".")[0])][_kind(name)]
        assert term.centres is not None
        owners = np.repeat(np.arange(len(rows)), feature.counts).tolist()
        windows = term.scaled(feature.values[: len(term.centres)])
        owner_of = {window.tobytes(): owner for window, owner in zip(windows, owners, strict=False)}
        known = rows[: max(owner_of.values()) + 1]
        numbers = [owner_of.get(centre.tobytes()) for centre in term.centres]
        origins = numbers, list(zip(short_places(rows), (row.label for row in known), strict=False))
        term.origins = np.frombuffer(msgspec.json.encode(origins), dtype=np.uint8)
    if head.fallback is not None:
        record_origins(head.fallback, rows, by_extractor)


def short_places(rows: Iterable[Example]) -> list[str]:
    """The rows' places without their files' folders, which a run that is passed on shouldn't tell.

    Files of one name keep as many of their innermost folders as it takes to tell them apart.
    """
    places = [_PLACE.findall(row.place.encode(errors="replace").decode())[0] for row in rows]
    paths = {source: Path(source).parts for source, _ in places}

    def shortened(own: tuple[str, ...]) -> str:
        others = set(paths.values()) - {own}
        depth = next(depth for depth in count(1) if all(other[-depth:] != own[-depth:] for other in others))
        return "/".join(own[-depth:])

    names = {source: shortened(own) for source, own in paths.items()}
    return [names[source] + position for source, position in places]


def head_evidence(
    head: Head, extractors: Sequence[Sequence[Scorer]], features: Features, rows: Sequence[Example]
) -> list[Evidence]:
    """Each row's evidence, from the head that scores it: this one, or for another language its fallback."""
    by_model = []
    for index, (scorer, *_) in enumerate(extractors):
        if (alone := _alone(head, index)) is not None:
            scores = zip(rows, alone.scores(features), strict=True)
            by_model.append([scorer.opinion(row, Scored(own, cut=False)) for row, own in scores])
    neighbours: list[list[Neighbour]] = [[] for _ in rows]
    for name, term in head.terms.items():
        if term.origins is not None:
            neighbours = _nearest(term, features[name])
    own = [Evidence(opinions, near) for near, *opinions in zip(neighbours, *by_model, strict=True)]
    if head.fallback is None or head.languages is None:
        return own
    both = zip(rows, own, head_evidence(head.fallback, extractors, features, rows), strict=True)
    return [other if other_language(row, head.languages) else each for row, each, other in both]


def staged_evidence(first: Evidence, second: Evidence, is_passed_on: bool) -> Evidence:
    """A row's evidence from both stages of a cascade. The second is heard even if the first answered."""
    notes = ("first stage; passed the row on", None) if is_passed_on else ("first stage; answered", "not needed")
    stages = zip((first, second), notes, strict=True)
    return Evidence([each._replace(note=note) for stage, note in stages for each in stage.opinions], second.neighbours)


def _alone(head: Head, extractor: int) -> Head | None:
    """The head with only one model's terms, and without the part of its bias that calibrates the others."""
    own = {name: term for name, term in head.terms.items() if name.startswith(f"{extractor}.")}
    bias = head.bias - sum(
        term.calibration for name, term in head.terms.items() if name not in own and term.calibration is not None
    )
    # A head that doesn't say how its bias is shared has it mostly for its label words.
    unshared = {name for name, term in head.terms.items() if _kind(name) == "scores" and term.calibration is None}
    if unshared and unshared.isdisjoint(own):
        bias = np.zeros_like(bias)
    return replace(head, terms=own, bias=bias) if own else None


def _nearest(term: HeadTerm, feature: Windowed) -> list[list[Neighbour]]:
    """By the cosine around the training rows' mean. Long rows are as near as their nearest windows."""
    assert term.origins is not None and term.centres is not None
    numbers, rows = msgspec.json.decode(term.origins.tobytes(), type=_Origins)
    cosines = feature.holding(_unit(term.scaled(feature.values)) @ _unit(term.centres).T).reduced(np.maximum)
    found = []
    for own in cosines:  # [centres]
        nearest: dict[int, float] = {}
        for centre in np.argsort(-own, kind="stable"):
            if (number := numbers[centre]) is not None:
                nearest.setdefault(number, float(own[centre]))
            if len(nearest) == _NEIGHBOURS:
                break
        found.append([Neighbour(*rows[number], cosine) for number, cosine in nearest.items()])
    return found


def _unit(vectors: Array) -> Array:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)


def _kind(feature_name: str) -> str:
    return feature_name.partition(".")[2]

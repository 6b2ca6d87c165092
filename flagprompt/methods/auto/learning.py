"""Reads the labelled rows with each candidate, and learns the head."""

from collections.abc import Sequence
from functools import cache, partial
from itertools import accumulate, takewhile

import numpy as np

from flagprompt.cloze.default_patterns import label_texts
from flagprompt.methods.auto import account
from flagprompt.methods.auto.assembly import assemble
from flagprompt.methods.auto.base_learners import BaseLearner, find_learners, head_learner
from flagprompt.methods.auto.candidates import Candidate
from flagprompt.methods.auto.folds import Folds, in_turns
from flagprompt.methods.auto.stacking import Stack, choose, has_room_to_gain, weigh
from flagprompt.methods.job import Job
from flagprompt.predictors.base import Array
from flagprompt.predictors.chunks import encoded_chunks
from flagprompt.predictors.stacked import StackedPredictor, read_view
from flagprompt.tasks import Example
from flagprompt.utils.reporting import counted, log, progress

_Features = dict[Candidate, dict[str, Array]]

# With more rows than this, the first of them decide which models are worth running on the rest.
_PILOT_ROWS = 600
_FEWEST_UNLABELED, _MOST_UNLABELED, _MOST_UNLABELED_CHARACTERS = 50, 1000, 100_000


def learn(
    job: Job, examples: Sequence[Example], unlabeled: Sequence[Example], tried: list[Candidate]
) -> StackedPredictor:
    task, rows = job.task, in_turns(job.task, examples)
    names_of = cache(partial(name_embeddings, job))

    def cross_fit(features: _Features, count: int) -> tuple[Folds, dict[Candidate, list[BaseLearner]]]:
        folds, calibrate = Folds.stratified(task, rows[:count]), job.prompt.calibrate is not False
        return folds, {each: find_learners(features[each], folds, names_of(each), calibrate) for each in features}

    count = len(rows) if len(rows) < 2 * _PILOT_ROWS else _PILOT_ROWS
    features = read(job, [each for each in tried if each.is_cloze or each.is_required], rows[:count])
    folds, by_model = cross_fit(features, count)
    if not by_model or has_room_to_gain(by_model, folds):
        more = read(job, [each for each in tried if each not in features], rows[:count])
        features, by_model = features | more, by_model | cross_fit(more, count)[1]
    if count < len(rows):
        rest = read(job, choose(by_model, folds, np.ones(count, dtype=bool)).candidates, rows[count:])
        features = {each: _joined([features[each], rest[each]]) for each in rest}
        folds, by_model = cross_fit(features, len(rows))
    stack = choose(by_model, folds, np.ones(len(rows), dtype=bool))
    first = stack.candidates[0]
    if "embedding" in features[first] and task.kind == "single-label" and (extra := _affordable(unlabeled, len(rows))):
        embeddings = read(job, [first], extra)[first]["embedding"]
        taught = head_learner("embedding", features[first]["embedding"], folds, names_of(first), embeddings)
        stack = _better(stack, by_model, first, taught, folds)

    head = assemble(stack, by_model, features, folds)
    predictor = StackedPredictor(
        task=task, options=job.options.for_scoring(), views=[each.view for each in stack.candidates], head=head
    )
    kept = {candidate.model_name for candidate in stack.candidates}
    predictor.training = {
        "chose": account.choices(stack, by_model),
        "left_out": sorted({candidate.model_name for candidate in tried} - kept),
        "estimate": account.cross_validate(task, rows, by_model, folds),
    }
    return predictor


def read(job: Job, candidates: Sequence[Candidate], rows: Sequence[Example]) -> _Features:
    features, cut = {}, np.zeros(len(rows), dtype=bool)
    for candidate in candidates:
        with progress(f"reading with {candidate.model_name}", len(rows) * len(candidate.view)) as advance:
            chunks = [
                read_view(candidate.view, encoded, job.options.for_scoring(), advance)
                for _, encoded in encoded_chunks(iter(rows), [part.strategy for part in candidate.view])
            ]
        features[candidate] = _joined([found for found, _ in chunks])
        cut |= np.concatenate([was_cut for _, was_cut in chunks])
    if cut.any():
        log.warning("%d of %s had to be cut to fit", cut.sum(), counted(len(rows), "row"))
    return features


def name_embeddings(job: Job, candidate: Candidate) -> Array | None:
    """[labels, width], if the candidate is an encoder of single texts and the names say something."""
    texts, fields = label_texts(job.task), job.task.fields
    if texts is None or candidate.is_cloze or job.task.is_pair:
        return None
    rows = [Example(dict.fromkeys(fields, "") | {fields[0]: text}) for text in texts]
    encoded = [part.strategy(rows) for part in candidate.view]
    return read_view(candidate.view, encoded, job.options.for_scoring(), lambda rows: None)[0]["embedding"]


def _joined(chunks: Sequence[dict[str, Array]]) -> dict[str, Array]:
    return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}


def _affordable(unlabeled: Sequence[Example], labelled: int) -> list[Example]:
    """As many of the rows as can be read in a short while. Beside many labelled rows they would add nothing."""
    sizes = accumulate(min(sum(map(len, row.fields.values())), 2000) for row in unlabeled[:_MOST_UNLABELED])
    count = len(list(takewhile(lambda size: size <= _MOST_UNLABELED_CHARACTERS, sizes)))
    return list(unlabeled[:count]) if count >= max(_FEWEST_UNLABELED, labelled / 2) else []


def _better(
    stack: Stack, by_model: dict[Candidate, list[BaseLearner]], owner: Candidate, taught: BaseLearner, folds: Folds
) -> Stack:
    """Puts the self-trained head in the plain one's place, if the labelled rows speak for it."""
    changed = {each: by_model[each] for each in stack.candidates} | {owner: [taught]}
    other = weigh(changed, folds, np.ones(len(folds.targets), dtype=bool))
    if other.loss >= stack.loss:
        return stack
    by_model[owner] = changed[owner]
    return other

"""Searches for label words: PETAL (Schick, Schmid and Schütze, 2020) or LM-BFF (Gao et al., 2021)."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, get_args

import numpy as np
import torch
from msgspec import structs

from flagprompt.cloze import Batch, probe_strategy
from flagprompt.cloze.default_patterns import probes
from flagprompt.cloze.filling import fill
from flagprompt.errors import FlagpromptError, unknown
from flagprompt.io.cells import as_text
from flagprompt.methods.searching import check_search, rows_of_every_label
from flagprompt.models import ClozeModel, Hardware
from flagprompt.models.batching import TokenBudget
from flagprompt.models.scoring import in_batches
from flagprompt.options import DEFAULT_MODEL, PromptOptions, ScoringOptions
from flagprompt.predictors.base import Array, log_softmax
from flagprompt.tasks import PVP, Example, Task
from flagprompt.tasks.pattern import parse_pattern
from flagprompt.utils.reporting import counted, log, progress

Search = Literal["petal", "lm-bff"]

_COMMONEST_WORDS = 10_000
_PETAL_CANDIDATES, _LM_BFF_CANDIDATES, _BEAM = 1000, 100, 100


def search_label_words(
    task: Task,
    train: Sequence[Example],
    *,
    method: Search = "petal",
    count: int = 10,
    model: str | Path | None = None,
    unlabeled: Sequence[Example] = (),
    prompt: PromptOptions | None = None,
    options: ScoringOptions | None = None,
) -> Task:
    """Find the words with which a frozen model best tells the labels apart, at the blank of each pattern.

    Args:
        task: A single-label task.
        train: Labelled rows, with at least one of each label.
        method: `petal` gives one PVP with `count` words a label, and `lm-bff` gives `count` PVPs with one.
        count: See `method`. There are fewer, with a warning, if the words run out.
        model: A hub name or a folder.
        unlabeled: If given, only the commonest words in these rows are tried.
        prompt: The patterns (default: the first), `max_length` and `input_form`.
        options: The `precision`, `device` and `batch_size`.

    Returns:
        The task, with the new PVPs in place of its own.

    Raises:
        FlagpromptError: If the task is not single-label, a label has no row, or an option would have no effect.

    Examples:
        >>> from flagprompt import load_task, search_label_words
        >>> task = load_task("examples/tickets/task.toml")
        >>> found = search_label_words(task, task.read("examples/tickets/train.csv"), count=2)
        >>> {label: len(words) for label, words in found.pvps[0].verbalizer.items()}
        {'billing': 2, 'delivery': 2, 'bug': 2, 'praise': 2}
    """
    prompt, options = prompt or PromptOptions(), options or ScoringOptions()
    check_search(task, count, prompt, options)
    if method not in get_args(Search):
        raise unknown("search method", method, get_args(Search))
    rows = rows_of_every_label(task, train, is_rest_used=bool(unlabeled))
    labels = np.array([task.labels.index(row.label) for row in rows])
    cloze = ClozeModel.from_pretrained(model or DEFAULT_MODEL, revision=prompt.revision, input_form=prompt.input_form)
    known = task.pvps or probes(task, cloze.tokenizer.form)
    # A stray blank label must not confine the search to that row's words.
    texts = [*unlabeled, *(row for row in train if row.label is None)] if unlabeled else []
    found = []
    for pvp in [task.pvp(index) for index in prompt.pattern] or known[:1]:
        bare = PVP(pvp.pattern, list_options=False)
        words = _vocabulary(cloze, task, bare, texts)
        log_probs = _log_probabilities(cloze, task, bare, rows, list(words.values()), prompt, options)
        picks = [petal(log_probs, labels, count)] if method == "petal" else lm_bff(log_probs, labels, count)
        if (reached := min(map(len, picks[0])) if method == "petal" else len(picks)) < count:
            log.warning(
                "the %s at this blank give only %d of the %d asked for", counted(len(words), "word"), reached, count
            )
        spellings = list(words)
        for pick in picks:
            by_label = {
                as_text(label): [spellings[word] for word in own] for label, own in zip(task.labels, pick, strict=True)
            }
            found.append(structs.replace(bare, verbalizer={**by_label}, source=f"label words found by {method}"))
    return structs.replace(task, pvps=tuple(found))


def petal(log_probs: Array, labels: Array, count: int) -> list[list[int]]:
    """For each label, the indices of the `count` words with the best likelihood ratio.

    `log_probs` is [rows, words], and `labels` is [rows].
    """
    odds = log_probs - np.log1p(-np.exp(np.minimum(log_probs, -1e-7)))
    ratios = np.full((labels.max() + 1, log_probs.shape[1]), -np.inf)
    for label in range(len(ratios)):
        own, likely = labels == label, _likeliest(log_probs[labels == label], _PETAL_CANDIDATES)
        # The label's own rows weigh as much as all the others.
        ratios[label, likely] = (odds[own].sum(axis=0) * (~own).sum() / own.sum() - odds[~own].sum(axis=0))[likely]
    picks: list[list[int]] = [[] for _ in ratios]
    # Labels take turns, since no word can serve two.
    for _ in range(min(count, log_probs.shape[1] // len(ratios))):
        for label, own_words in enumerate(picks):
            if np.isfinite(ratios[label].max()):
                own_words.append(int(ratios[label].argmax()))
                ratios[:, own_words[-1]] = -np.inf
    return picks


def lm_bff(log_probs: Array, labels: Array, count: int) -> list[list[list[int]]]:
    """The `count` most accurate assignments of one word to each label, by a beam search over the labels.

    `log_probs` is [rows, words], and `labels` is [rows]. Ties go to the higher likelihood.
    """
    beam = np.zeros((1, 0), dtype=int)  # [assignments, labels so far]
    for label in range(labels.max() + 1):
        likely = _likeliest(log_probs[labels == label], _LM_BFF_CANDIDATES)
        assignments = np.array([[*chosen, word] for chosen in beam for word in likely if word not in chosen])
        rows = np.flatnonzero(labels <= label)
        accuracies, likelihoods = np.zeros(len(assignments)), np.zeros(len(assignments))
        for row in rows:
            scores = log_softmax(log_probs[row, assignments])
            accuracies += scores.argmax(axis=1) == labels[row]
            likelihoods += scores[:, labels[row]]
        beam = assignments[np.lexsort((-likelihoods, -accuracies))[: max(_BEAM, count)]]
    return beam[:count, :, None].tolist()


def _likeliest(log_probs: Array, count: int) -> Array:
    return np.argsort(-log_probs.sum(axis=0), kind="stable")[:count]


def _vocabulary(model: ClozeModel, task: Task, pvp: PVP, texts: Sequence[Example]) -> dict[str, int]:
    """The words that are one token at the blank; if there is unlabeled text, only its commonest."""
    tokenizer = model.tokenizer
    counts = Counter(word for row in texts for text in row.fields.values() for word in re.findall(r"[^\W\d_]+", text))
    spelt = (tokenizer.decode([token]).strip() for token in range(tokenizer.vocabulary.size))
    pool = [word for word, _ in counts.most_common()] or list(dict.fromkeys(spelt))
    words = [word for word in pool if word.isalpha() and (len(word) > 1 or not word.isascii())]
    lead = fill(parse_pattern(pvp.pattern, task.fields), Example(dict.fromkeys(task.fields, "x")), [], tokenizer).lead
    encoded = tokenizer.encode([(lead or "") + word for word in words], [lead is not None] * len(words))
    by_token: dict[int, str] = {}
    for word, ids in zip(words, encoded, strict=True):
        if len(ids) == 1 and ids[0] != tokenizer.vocabulary.own.get("UNK"):
            by_token.setdefault(ids[0], word)
    if len(by_token) < len(task.labels):
        raise FlagpromptError(f"only {len(by_token)} words are one token at this blank, which is fewer than the labels")
    return {word: token for token, word in list(by_token.items())[: _COMMONEST_WORDS if counts else None]}


def _log_probabilities(
    model: ClozeModel,
    task: Task,
    pvp: PVP,
    rows: Sequence[Example],
    tokens: list[int],
    prompt: PromptOptions,
    options: ScoringOptions,
) -> Array:
    """[rows, tokens], from the softmax over the whole vocabulary."""
    records, hardware = probe_strategy(task, model.tokenizer, pvp, prompt.max_length)(rows), Hardware.choose(options)
    model.materialize(hardware)

    def read(batch: Batch) -> dict[str, torch.Tensor]:
        logits = model(batch, logits_at=[(index, 0) for index in range(len(batch))]).logits
        return {"log_probs": logits.log_softmax(-1)[:, tokens]}

    with progress("scoring", len(rows)) as advance:
        found = in_batches(model, records, TokenBudget.for_hardware(hardware, options.batch_size), advance, read)
    return np.stack([row["log_probs"] for row in found])

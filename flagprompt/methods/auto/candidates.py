"""The feature extractors that auto tries on a task: a language model behind each pattern, and sentence encoders."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from flagprompt.cloze import CollateStrategy, collate_strategy, head_strategy, probe_strategy
from flagprompt.cloze.default_patterns import label_texts, probes, text_slots, written_pvps
from flagprompt.cloze.filling import MOST_LISTED_OPTIONS
from flagprompt.errors import FlagpromptError, located
from flagprompt.methods.auto.languages import other_languages
from flagprompt.methods.job import Job
from flagprompt.models import ClozeModel, EncoderModel, Model
from flagprompt.predictors.single import TorchScorer
from flagprompt.predictors.stacked import FeatureExtractor
from flagprompt.tasks import PVP, Example
from flagprompt.tasks.examples import label_key
from flagprompt.tasks.pattern import literal
from flagprompt.utils.reporting import log

LANGUAGE_MODEL = "google/flan-t5-base"
# The first is better at topics, and the second at tone.
ENCODER = "sentence-transformers/all-mpnet-base-v2"
SMALL_ENCODER = "intfloat/e5-small-v2"
MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"

ROWS_TO_TELL_LANGUAGE = 2000
_MOST_TASK_PATTERNS = 3
_VOCABULARY_CHECK_ROWS = 200
# Labels that mean nothing without their question, so that generic prompts are tried too.
_BARE_ANSWERS = {"yes", "no", "true", "false"}


@dataclass(frozen=True, eq=False)
class Candidate:
    """A feature extractor that the stack may keep or leave out."""

    extractor: FeatureExtractor
    is_required: bool = False  # kept even if cross-validation sees no gain: it was named, or reads other languages

    @property
    def is_cloze(self) -> bool:
        return self.extractor[0].model.kind == "cloze"

    @property
    def model_name(self) -> str:
        return self.extractor[0].model.source.name


def find_candidates(job: Job, sample: Sequence[Example]) -> list[Candidate]:
    """The cloze candidates, and then the encoders. `sample` shows which languages and scripts the models must read."""
    cloze_flag = _cloze_flag(job)
    if job.auto.fast and (job.model or job.auto.embedding_model or cloze_flag):
        other = cloze_flag or ("--model" if job.model else "--embedding-model")
        raise FlagpromptError(f"--fast picks its own model and uses no pattern; leave out --fast or {other}")
    if job.model or job.auto.embedding_model:
        return _named(job)
    languages = other_languages(sample)
    if languages:
        shares = ", ".join(f"{share:.0%} {language}" for language, share in list(languages.items())[:3])
        log.info("some rows are not in English (%s), so the sentence encoder is a multilingual one", shares)
    encoders = [MULTILINGUAL_ENCODER] if languages else [SMALL_ENCODER] if job.auto.fast else [ENCODER, SMALL_ENCODER]
    clozes = []
    if cloze_flag or (not job.auto.fast and len(job.task.labels) <= MOST_LISTED_OPTIONS):
        model = ClozeModel.from_pretrained(LANGUAGE_MODEL, input_form=job.prompt.input_form)
        if _vocabulary_covers(model, sample):
            clozes = _clozes(job, model)
        elif cloze_flag:
            raise FlagpromptError(f"{LANGUAGE_MODEL} can't spell these rows; name another, or leave out {cloze_flag}")
        else:
            log.info("%s can't spell these rows, so it is left out", LANGUAGE_MODEL)
    return clozes + [_encoder(job, name, is_required=bool(languages)) for name in encoders]


def _cloze_flag(job: Job) -> str | None:
    """The name of a given option that only a language model can honour, if there is one."""
    return "--pattern" if job.prompt.pattern else None if job.prompt.input_form == "auto" else "--input-form"


def _named(job: Job) -> list[Candidate]:
    """The candidates for the models that the user named."""
    encoders: list[str | Path] = list(job.auto.embedding_model)
    clozes = []
    if job.model and EncoderModel.is_one(job.model):
        encoders.insert(0, job.model)
    elif job.model:
        clozes = _clozes(job, ClozeModel.from_pretrained(job.model, input_form=job.prompt.input_form))
    if (flag := _cloze_flag(job)) and not clozes:
        raise FlagpromptError(f"a sentence encoder reads no pattern; leave out {flag}, or name a language model")
    required = [Candidate(cloze.extractor, is_required=True) for cloze in clozes]
    return required + [_encoder(job, name, is_required=True) for name in encoders]


def _vocabulary_covers(model: Model, sample: Sequence[Example]) -> bool:
    """Whether at least 80% of the rows have at most 15% unknown tokens."""
    unknown = model.tokenizer.vocabulary.own.get("UNK")
    texts = [
        " ".join(re.findall(r"\w+", " ".join(row.fields.values())[:300])) for row in sample[:_VOCABULARY_CHECK_ROWS]
    ]
    lost = [ids.count(unknown) > 0.15 * len(ids) for ids in model.tokenizer.encode(texts)]  # type: ignore[arg-type]
    return sum(lost) <= 0.2 * len(lost)


def _clozes(job: Job, model: ClozeModel) -> list[Candidate]:
    """A candidate for each of the task's first PVPs, or if it has none, for default ones made from the labels' names.

    Where the names say little, generic prompts with no verbalizer are added, and give only their hidden states.
    """
    task, tokenizer, limit = job.task, model.tokenizer, job.prompt.max_length
    indices = job.prompt.pattern or range(min(len(task.pvps), _MOST_TASK_PATTERNS))
    strategies = [collate_strategy(task, tokenizer, index, limit) for index in indices]
    if not strategies:
        generic = [probe_strategy(task, tokenizer, pvp, limit) for pvp in probes(task, tokenizer.form)]
        for pvp in written_pvps(task, tokenizer.form):
            try:
                strategies.append(collate_strategy(task, tokenizer, pvp, limit))
            except FlagpromptError as error:
                log.info(
                    "the label names make no verbalizer: %s", str(error).removeprefix(f"pattern {pvp.pattern!r}: ")
                )
        is_vague = task.is_pair or _BARE_ANSWERS.intersection(map(label_key, task.labels)) or not label_texts(task)
        strategies += generic if is_vague or not strategies else []
    return [Candidate([_scorer(job, model, strategy)]) for strategy in strategies]


def _encoder(job: Job, name: str | Path, is_required: bool) -> Candidate:
    """A sentence encoder's candidate. A pair's two texts are embedded separately."""
    model, task = EncoderModel.from_pretrained(name), job.task
    # E5's models were trained with this in front of every text.
    is_e5 = re.search(r"\be5\b", str(name).rstrip("/").rpartition("/")[2], re.IGNORECASE)
    prefix = literal(model.config.prompt) or ("query: " if is_e5 else "")
    texts = text_slots(task) if task.is_pair else [" ".join(text_slots(task))]
    limit = job.prompt.max_length or model.tokenizer.limit
    with located(name):
        strategies = [head_strategy(task, model.tokenizer, limit, PVP(f"{prefix}{text}{{mask}}")) for text in texts]
    return Candidate([_scorer(job, model, strategy) for strategy in strategies], is_required)


def _scorer(job: Job, model: Model, strategy: CollateStrategy) -> TorchScorer:
    return TorchScorer(task=job.task, options=job.options.for_scoring(), model=model, strategy=strategy)

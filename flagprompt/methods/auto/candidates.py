"""The feature extractors that auto tries on a task: a language model behind each pattern, and sentence encoders."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec import structs

from flagprompt.cloze import CollateStrategy, collate_strategy, head_strategy, probe_strategy
from flagprompt.cloze.default_patterns import label_texts, probes, text_slots, written_pvps
from flagprompt.cloze.filling import MOST_LISTED_OPTIONS
from flagprompt.errors import FlagpromptError, listing, located
from flagprompt.methods.auto.languages import LanguageEvidence, can_spell, is_multilingual
from flagprompt.methods.job import Job
from flagprompt.models import ClozeModel, EncoderModel, Model
from flagprompt.predictors.languages import ENGLISH
from flagprompt.predictors.single import TorchScorer
from flagprompt.predictors.stacked import FeatureExtractor
from flagprompt.tasks import PVP, Example
from flagprompt.tasks.examples import label_key
from flagprompt.tasks.pattern import literal
from flagprompt.utils.reporting import log

LANGUAGE_MODEL, LARGE_LANGUAGE_MODEL = "google/flan-t5-base", "google/flan-t5-large"
# The first is better at topics, and the second at tone.
ENCODER = "sentence-transformers/all-mpnet-base-v2"
SMALL_ENCODER = "intfloat/e5-small-v2"
# It takes half the time of the small encoder. Fine-tuned, it follows a teacher as closely on topics, but not on tone.
STUDENT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
MULTILINGUAL_LANGUAGE_MODEL = "FacebookAI/xlm-roberta-base"
# The languages on the multilingual encoder's model card, and then the identifier's codes for varieties of them.
ENCODER_LANGUAGES = frozenset(
    """ar bg ca cs da de el en es et fa fi fr gl gu he hi hr hu hy id it ja ka ko ku lt lv mk mn mr ms my nl no pl pt ro
    ru sk sl sq sr sv th tr uk ur vi zh
    ary arz bs nn wuu yue""".split()  # noqa: SIM905
)

ROWS_TO_TELL_LANGUAGE = 2000
_MOST_TASK_PATTERNS = 3
# Labels that mean nothing without their question, so that generic prompts are tried too.
_BARE_ANSWERS = {"yes", "no", "true", "false"}


@dataclass(frozen=True, eq=False)
class Candidate:
    """A feature extractor that the stack may keep or leave out."""

    extractor: FeatureExtractor
    is_required: bool  # kept even if cross-validation sees no gain: it was named, or reads other languages
    is_multilingual: bool
    languages: frozenset[str] | None  # those that it reads; None for a multilingual model with no known list

    @property
    def is_cloze(self) -> bool:
        return self.extractor[0].model.kind == "cloze"

    @property
    def model_name(self) -> str:
        return self.extractor[0].model.source.name

    def reads(self, language: str) -> bool:
        return self.languages is None or language in self.languages


def find_candidates(job: Job, sample: Sequence[Example]) -> list[Candidate]:
    """The cloze candidates, and then the encoders. `sample` shows which languages and scripts the models must read."""
    cloze_flag = _cloze_flag(job)
    if job.auto.fast and (job.model or job.auto.embedding_model or cloze_flag):
        other = cloze_flag or ("--model" if job.model else "--embedding-model")
        raise FlagpromptError(f"--fast picks its own model and uses no pattern; leave out --fast or {other}")
    evidence = LanguageEvidence.of(job.task, sample, has_labelled_rows=bool(job.train))
    if job.model or job.auto.embedding_model:
        return _named(job, evidence)
    if reason := evidence.beyond_english():
        log.info("%s, so the sentence encoder is a multilingual one", reason)
    encoders = [MULTILINGUAL_ENCODER] if reason else [SMALL_ENCODER] if job.auto.fast else [ENCODER, SMALL_ENCODER]
    has_cloze = cloze_flag or (not job.auto.fast and len(job.task.labels) <= MOST_LISTED_OPTIONS)
    clozes = _default_clozes(job, evidence) if has_cloze else []
    return clozes + [_encoder(job, name, evidence, is_required=bool(reason)) for name in encoders]


def student_starts(job: Job, encoder: Candidate, sample: Sequence[Example]) -> list[Candidate]:
    """The models to fine-tune into a student: this encoder, and if it is auto's own English one, a smaller one too."""
    if encoder.is_required:
        return [encoder]
    if asked := job.prompt.max_length:
        limit = EncoderModel.from_pretrained(STUDENT_ENCODER).tokenizer.limit
        if limit and asked > limit:
            return [encoder]
    evidence = LanguageEvidence.of(job.task, sample, has_labelled_rows=True)
    return [encoder, _encoder(job, STUDENT_ENCODER, evidence, is_required=False)]


def has_large_model(candidates: Sequence[Candidate]) -> bool:
    """Whether --thorough has added one."""
    return {LARGE_LANGUAGE_MODEL, LANGUAGE_MODEL} <= {each.model_name for each in candidates}


def _default_clozes(job: Job, evidence: LanguageEvidence) -> list[Candidate]:
    """FLAN-T5's candidates, or where it can't spell the rows, a multilingual masked model's."""
    model = _cloze_model(job, LANGUAGE_MODEL)
    if can_spell(model.tokenizer, evidence.rows or [evidence.names]):
        models = [_cloze_model(job, LARGE_LANGUAGE_MODEL), model] if job.settings.thorough else [model]
        pairs = [(each, strategy) for each in models for strategy in _cloze_strategies(job, each)]
        return [_candidate(job, each, [strategy], evidence, is_required=False) for each, strategy in pairs]
    if job.train or _cloze_flag(job):
        log.info("%s can't spell these rows, so %s takes its place", LANGUAGE_MODEL, MULTILINGUAL_LANGUAGE_MODEL)
        model = _cloze_model(job, MULTILINGUAL_LANGUAGE_MODEL)
        try:
            strategies = [_in_one_token(job, strategy) for strategy in _cloze_strategies(job, model)]
        except FlagpromptError as error:
            if _cloze_flag(job):
                raise
            log.info("%s is left out too: %s", MULTILINGUAL_LANGUAGE_MODEL, error)
            return []
    else:
        # With no labelled rows to weigh it by, the masked model makes the encoder's answers worse.
        log.info("%s can't spell these texts, so it is left out", LANGUAGE_MODEL)
        return []
    return [_candidate(job, model, [strategy], evidence, is_required=False) for strategy in strategies]


def _cloze_model(job: Job, name: str | Path) -> ClozeModel:
    return ClozeModel.from_pretrained(name, input_form=job.prompt.input_form)


def _cloze_flag(job: Job) -> str | None:
    """The name of a given option that only a language model can honour, if there is one."""
    return "--pattern" if job.prompt.pattern else None if job.prompt.input_form == "auto" else "--input-form"


def _named(job: Job, evidence: LanguageEvidence) -> list[Candidate]:
    """The candidates for the models that the user named."""
    encoders: list[str | Path] = list(job.auto.embedding_model)
    clozes = []
    if job.model and EncoderModel.is_one(job.model):
        encoders.insert(0, job.model)
    elif job.model:
        strategies = _cloze_strategies(job, model := _cloze_model(job, job.model))
        clozes = [_candidate(job, model, [strategy], evidence, is_required=True) for strategy in strategies]
    if (flag := _cloze_flag(job)) and not clozes:
        raise FlagpromptError(f"a sentence encoder reads no pattern; leave out {flag}, or name a language model")
    named = clozes + [_encoder(job, name, evidence, is_required=True) for name in encoders]
    if unread := [code for code in evidence.expected() if not any(each.reads(code) for each in named)]:
        log.warning("no model that was named can spell %s, so rows in it will get no label", listing(unread))
    return named


def _cloze_strategies(job: Job, model: ClozeModel) -> list[CollateStrategy]:
    """One for each of the task's first PVPs, or if it has none, for default ones made from the labels' names.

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
    return strategies


def _in_one_token(job: Job, strategy: CollateStrategy) -> CollateStrategy:
    """A masked model needs a pass for each length of answer, and can't then be exported.

    So each label is scored by its first token, or where two labels share theirs, only the hidden state is read.
    """
    if strategy.single_token or job.prompt.pattern:
        return strategy
    task, tokenizer, pvp, limit = job.task, strategy.tokenizer, strategy.pvp, job.prompt.max_length
    # Chinese and Japanese words often have no token with a space before it, so they would all start with a bare space.
    for pattern in (pvp.pattern, pvp.pattern.replace(" {mask}", "{mask}")):
        shortened = collate_strategy(task, tokenizer, structs.replace(pvp, pattern=pattern, score="prefix"), limit)
        [record] = shortened.encode([Example(dict.fromkeys(task.fields, ""))])
        if shortened.single_token and all(tokenizer.decode(answer).strip() for answer in record.answers):
            return shortened
    return probe_strategy(task, tokenizer, PVP(pvp.pattern), limit)


def _encoder(job: Job, name: str | Path, evidence: LanguageEvidence, is_required: bool) -> Candidate:
    """A sentence encoder's candidate. A pair's two texts are embedded separately."""
    model, task = EncoderModel.from_pretrained(name), job.task
    # E5's models were trained with this in front of every text.
    is_e5 = re.search(r"\be5\b", model.source.name.rstrip("/").rpartition("/")[2], re.IGNORECASE)
    prefix = literal(model.config.prompt) or ("query: " if is_e5 else "")
    texts = text_slots(task) if task.is_pair else [" ".join(text_slots(task))]
    limit = job.prompt.max_length or model.tokenizer.limit
    with located(name):
        strategies = [head_strategy(task, model.tokenizer, limit, PVP(f"{prefix}{text}{{mask}}")) for text in texts]
    return _candidate(job, model, strategies, evidence, is_required)


def _candidate(
    job: Job, model: Model, strategies: Sequence[CollateStrategy], evidence: LanguageEvidence, is_required: bool
) -> Candidate:
    """A model reads the languages that it was made for, and those of the evidence that it can spell."""
    options, name, spelt = job.options.for_scoring(), model.source.name, evidence.spelt_by(model.tokenizer)
    extractor = [TorchScorer(task=job.task, options=options, model=model, strategy=each) for each in strategies]
    if name == MULTILINGUAL_ENCODER:
        return Candidate(extractor, is_required, True, ENCODER_LANGUAGES | spelt)
    if name == MULTILINGUAL_LANGUAGE_MODEL or is_multilingual(model.tokenizer):
        return Candidate(extractor, is_required, True, None)
    return Candidate(extractor, is_required, False, ENGLISH | spelt)

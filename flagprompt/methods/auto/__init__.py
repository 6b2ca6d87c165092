"""auto: frozen models, a light head on what they give, and cross-validation to weigh the parts."""

from collections.abc import Sequence
from dataclasses import asdict, fields, replace

from flagprompt.errors import FlagpromptError, listing
from flagprompt.launch import current_launch
from flagprompt.methods.auto import account
from flagprompt.methods.auto.candidates import LANGUAGE_MODEL, find_candidates
from flagprompt.methods.auto.learning import learn
from flagprompt.methods.job import Job
from flagprompt.models import Hardware
from flagprompt.options import TrainingOptions
from flagprompt.parallel.ranks import Ranks
from flagprompt.predictors.base import Predictor
from flagprompt.predictors.run_folder import write_run
from flagprompt.predictors.zero_shot import zero_shot
from flagprompt.reporting import log
from flagprompt.tasks import Example
from flagprompt.tasks.examples import labelled_rows
from flagprompt.tasks.sampling import sample_rows
from flagprompt.tasks.training_rows import training_rows

_OWN_OPTIONS = {"precision", "device", "batch_size", "seed", "save_dir", "overwrite"}
_UNLABELED_SAMPLE = 2000


def fit(job: Job) -> Predictor:
    from flagprompt.training.settings import digest, rows_digest
    from flagprompt.training.workspace import open_workspace

    _check_options(job.options)
    job = replace(job, options=replace(job.options, micro_batch_size=job.options.batch_size))
    hardware = Hardware.choose(job.options)
    rows = training_rows(job.task, job.train, is_rest_used=True)
    dev = [] if job.dev is None else labelled_rows(job.dev)
    blank = [row for row in job.train if row.label is None]
    unlabeled = sample_rows([*blank, *job.unlabeled], _UNLABELED_SAMPLE, job.options.seed)
    is_choice = job.task.kind == "choice"
    tried = [] if is_choice else find_candidates(job, sample_rows([*rows, *unlabeled], _UNLABELED_SAMPLE))
    settings = {
        "method": "auto",
        "model": [str(job.model), *(part.model.identity for candidate in tried for part in candidate.view)],
        "task": digest(job.task),
        "prompt": digest(asdict(job.prompt)),
        "precision": job.options.precision,
        "training_rows": rows_digest(rows),
        "unlabeled_rows": rows_digest(unlabeled),
    }
    with open_workspace(Ranks(), settings, job.options) as workspace:
        predictor = _choosing(job, rows) if is_choice else learn(job, rows, unlabeled, tried)
        predictor.trained_rows = frozenset(row.digest() for row in rows)
        predictor.training = {
            "settings": settings,
            "hardware": f"1 x {hardware.device.type}, {hardware.precision}",
            **(predictor.training or {}),
            "dev": asdict(predictor.evaluate(dev)) if dev else None,
        }
        if workspace.folder is not None and workspace.checkpoints is not None:
            write_run(predictor, workspace.folder, Ranks())
            workspace.checkpoints.clear()  # of a run that this one replaced
            log.info("saved the run in %s", workspace.folder)
    return predictor


def _check_options(options: TrainingOptions) -> None:
    given = [spec.name for spec in fields(options) if getattr(options, spec.name) != spec.default]
    flags = [f"--{name.replace('_', '-')}" for name in given if name not in _OWN_OPTIONS]
    if flags or current_launch() is not None:
        raise FlagpromptError(
            f"the method auto trains no weights and runs in one process, so it has no use for "
            f"{listing(flags) or 'a launcher'}; add --method finetune"
        )


def _choosing(job: Job, rows: Sequence[Example]) -> Predictor:
    """Where each row brings its own answers, a head has no labels to learn, so the rows only give an estimate."""
    if job.auto.fast or job.auto.embedding_model:
        raise FlagpromptError("a choice task needs a language model; leave out --fast and --embedding-model")
    predictor = zero_shot(job.task, job.model or LANGUAGE_MODEL, job.prompt, job.options.for_scoring())
    predictor.training = {
        "chose": [
            {"model": part.model.source.name, "pattern": part.strategy.pvp.pattern, "shares": {}}
            for part in predictor.parts
        ],
        "left_out": [],
        "estimate": account.estimate(job.task, rows, predictor.predict(rows)),
    }
    return predictor

"""Tells a run's hub name from a folder, and downloads the run that it names."""

import os
import re
from difflib import get_close_matches
from pathlib import Path

from flagprompt.errors import FlagpromptError, first_line
from flagprompt.predictors.runs.manifest import MANIFEST, read_manifest
from flagprompt.utils.hub import bound_timeout

REPOSITORY = r"\w[\w.-]*/\w[\w.-]*"
_ON_HUB = "hf://"
_HUB_NAME = re.compile(rf"({REPOSITORY})(?:@(\w[\w.-]*))?", re.ASCII)
# Where runs are commonly kept. Such a path, given in the wrong directory, must not fetch a stranger's run.
_USUAL_FOLDERS = {"checkpoints", "data", "exports", "model", "models", "out", "output", "outputs", "results"}
_USUAL_FOLDERS |= {"run", "runs", "tmp"}


def locate_run(run: str | Path) -> Path:
    """The folder of a run that is given by its path or as OWNER/NAME[@REVISION]. A `Path` is always a path."""
    if not isinstance(run, str):
        return Path(run)
    name = _HUB_NAME.fullmatch(run.removeprefix(_ON_HUB))
    if run.startswith(_ON_HUB):
        if name is None:
            raise FlagpromptError(f"{run}: a run on the hub is {_ON_HUB}OWNER/NAME or {_ON_HUB}OWNER/NAME@REVISION")
    elif name is None or os.path.lexists(run):
        return Path(run)
    elif _could_be_a_path(*name[1].split("/")):
        raise FlagpromptError(f"{run}: there is no such folder; for a run on the hub, write {_ON_HUB}{run}")
    return _download(run, name[1], name[2])


def _could_be_a_path(owner: str, name: str) -> bool:
    if os.path.lexists(owner) or owner.lower() in _USUAL_FOLDERS:
        return True
    # The folder's name may be what is mistyped.
    holders = [path.parent.name.lower() for path in Path().glob(f"*/{name}")]
    return bool(get_close_matches(owner.lower(), holders, cutoff=0.7))


def _download(run: str, repo: str, revision: str | None) -> Path:
    """Only the files that the manifest lists, all from one commit. If the hub can't be reached, the cache is used."""
    from huggingface_hub import hf_hub_download, snapshot_download

    bound_timeout()
    try:
        folder = Path(hf_hub_download(repo, MANIFEST, revision=revision)).parent
        own = [pattern for name in read_manifest(folder).files for pattern in (name, f"{name}/*")]
        if own:
            snapshot_download(repo, revision=folder.name, allow_patterns=own)
    except FlagpromptError:
        raise
    except Exception as error:  # the HTTP client's errors share no base with the hub's
        raise FlagpromptError(f"{run}: there is no such folder, and {_explained(error)}") from None
    return folder


def _explained(error: Exception) -> str:
    from huggingface_hub import errors

    log_in = "log in with `hf auth login` or set HF_TOKEN"
    if isinstance(error, errors.GatedRepoError):
        return f"on the hub it is gated; accept its terms on its page, then {log_in}"
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"the hub shows no such run; check the name, or if it is private, {log_in}"
    if isinstance(error, errors.RevisionNotFoundError):
        return "the hub's repository has no such revision"
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return f"the hub's repository is not a run: it has no {MANIFEST}"
    return f"it can't be had from the hub ({first_line(error.__cause__ or error)})"

"""Uploads a run to the hub, in one commit."""

import re
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path

import msgspec

from flagprompt.errors import FlagpromptError, first_line, listing, located
from flagprompt.predictors.runs.manifest import MANIFEST, Manifest, read_manifest
from flagprompt.predictors.sharing.card import CARD, model_card
from flagprompt.predictors.sharing.contents import REQUIREMENTS, holdings, own_files
from flagprompt.predictors.sharing.download import REPOSITORY, locate_run
from flagprompt.utils.hub import bound_timeout
from flagprompt.utils.reporting import counted, log

_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN to a token that may write"


class Pushable(ABC):
    """What can be saved as a run can be pushed: a `Predictor` or a `ClozeClassifier`."""

    @abstractmethod
    def save(self, folder: str | Path, overwrite: bool = False) -> None:
        """Write a run folder."""

    def push_to_hub(
        self,
        repo: str,
        *,
        private: bool = True,
        overwrite: bool = False,
        token: str | None = None,
        dry_run: bool = False,
    ) -> str | None:
        """Upload it to the Hugging Face hub as a run. It takes and returns the same as `flagprompt.push_to_hub`."""
        return push_to_hub(self, repo, private=private, overwrite=overwrite, token=token, dry_run=dry_run)


def push_to_hub(
    run: str | Path | Pushable,
    repo: str,
    *,
    private: bool = True,
    overwrite: bool = False,
    token: str | None = None,
    dry_run: bool = False,
) -> str | None:
    """Upload a run to the Hugging Face hub with a model card, so that `load_run(repo)` opens it anywhere.

    It first logs what the run holds of your rows. Only the run's own files are sent, and without local paths.

    Args:
        run: A run's folder or hub name, a predictor, or a fitted `ClozeClassifier`.
        repo: The repository, as OWNER/NAME. It is made if it is missing.
        private: Whether the repository is private. An existing one must be as this says, and is never changed.
        overwrite: Replace the run and the model card that the repository holds. Its other files are left alone.
        token: A hub token that may write. By default it is HF_TOKEN, or the one from `hf auth login`.
        dry_run: Only say what would be sent. The repository is not contacted.

    Returns:
        The repository's address, or None for a dry run.

    Raises:
        FlagpromptError: If the run is damaged or needs a model that is only on this machine, the repository is not as
            `private` and `overwrite` ask, or the hub refuses.

    Examples:
        >>> from flagprompt import zero_shot
        >>> push_to_hub(zero_shot("examples/tickets/task.toml"), "acme/tickets", dry_run=True)
    """
    from huggingface_hub import get_token

    if not re.fullmatch(REPOSITORY, repo, re.ASCII):
        raise FlagpromptError(f"a repository on the hub is OWNER/NAME, not {repo!r:.80}")
    if not (dry_run or token or get_token()):
        raise FlagpromptError(f"pushing needs an account on the hub: {_LOG_IN}")
    with tempfile.TemporaryDirectory() as saved:
        if not isinstance(run, str | Path):
            run.save(saved)
        folder = locate_run(run) if isinstance(run, str | Path) else Path(saved)
        manifest = read_manifest(folder)
        with located(run if isinstance(run, str | Path) else "the run"):
            files, held = own_files(folder, manifest), holdings(folder, manifest)
        sent = msgspec.json.decode(files[MANIFEST], type=Manifest)  # type: ignore[arg-type]
        files[CARD] = model_card(repo, sent, held).encode()
        readers = "everyone who can read the private" if private else "everyone, in the public"
        log.info("the run will show this to %s repository %s:\n  - %s", readers, repo, "\n  - ".join(held))
        size = sum(len(file) if isinstance(file, bytes) else file.stat().st_size for file in files.values())
        action = "a push would send" if dry_run else "sending"
        log.info("%s %s, %s MB in all", action, counted(len(files), "file"), f"{size / 1e6:,.1f}")
        if dry_run:
            return None
        try:
            return _commit(repo, files, private, overwrite, token)
        except FlagpromptError:
            raise
        except Exception as error:  # the HTTP client's errors share no base with the hub's
            is_refused = getattr(getattr(error, "response", None), "status_code", None) in (401, 403)
            cause = getattr(error, "server_message", None) or first_line(error)
            advice = f"; check the owner's name, then {_LOG_IN}" * is_refused
            raise FlagpromptError(f"the run can't be pushed to {repo} ({cause}){advice}") from None


def _commit(repo: str, files: Mapping[str, Path | bytes], private: bool, overwrite: bool, token: str | None) -> str:
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    bound_timeout()
    api = HfApi(token=token)
    address = api.create_repo(repo, private=private, exist_ok=True)
    there = api.model_info(repo)
    if private and not there.private:
        raise FlagpromptError(f"{repo} exists and is public; use another name, or publish the run with --public")
    if there.private and not private:
        # Making it public would publish its earlier commits too.
        raise FlagpromptError(f"{repo} exists and is private; leave out --public, or first make it public on the hub")
    present = {file.rfilename for file in there.siblings or []}
    if (replaced := present & {MANIFEST, CARD}) and not overwrite:
        raise FlagpromptError(f"{repo} already has {listing(sorted(replaced))}; use another name, or add --overwrite")
    earlier = {REQUIREMENTS}
    if MANIFEST in present:
        # A name alone can't tell which files are the earlier run's, as a user's may look the same.
        path = Path(api.hf_hub_download(repo, MANIFEST, revision=there.sha))
        with located(f"the run in {repo} can't be replaced"):
            earlier |= read_manifest(path.parent).files
    stale = [name for name in sorted(present - files.keys()) if name.partition("/")[0] in earlier]
    api.create_commit(
        repo,
        [*map(CommitOperationDelete, stale), *(CommitOperationAdd(name, file) for name, file in files.items())],
        commit_message="Push a flagprompt run",
        parent_commit=there.sha,  # so that of two pushes at once, one fails and leaves no files behind
    )
    return str(address)

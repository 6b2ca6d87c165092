"""`flagprompt push`."""

from typing import Annotated

import typer

from flagprompt.cli.flags import Run


def push(
    *,
    run: Run,
    repo: Annotated[str, typer.Option(metavar="OWNER/NAME", help="The repository. It is made if it is missing.")],
    public: Annotated[bool, typer.Option("--public", help="Let everyone read it. Default: private.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the run that it already holds.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what the run holds of your rows.")] = False,
) -> None:
    """Upload a run to the Hugging Face hub, with a model card.

    It first says what the run holds of your rows. Log in with `hf auth login`, or set HF_TOKEN.
    """
    from flagprompt.predictors.sharing.upload import push_to_hub

    if address := push_to_hub(run, repo, private=not public, overwrite=overwrite, dry_run=dry_run):
        print(address)

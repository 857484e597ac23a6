"""The command that trains by PATE."""

from pathlib import Path
from typing import Annotated

import typer

from hushgrad.cli.commands.options import (
    OUT,
    DryRun,
    Overrides,
    Overwrite,
    Resume,
    among_ranks,
    check_out_flag,
    expanded,
    source_and_overrides,
    source_argument,
)
from hushgrad.config.loading import DEFAULT_PATE_PRESET, load_pate_config
from hushgrad.config.pate_schema import PateConfig
from hushgrad.errors import UserError
from hushgrad.run_folder.checks import check_pate_out, saved_pate_config

commands = typer.Typer()


@commands.command(
    short_help="Train a student by PATE.",
    epilog="Example: hushgrad pate pate-digits privacy.epsilon=8 --out runs/pate-digits",
)
def pate(
    out: Annotated[Path | None, OUT] = None,
    source: Annotated[str | None, source_argument("pate")] = None,
    overrides: Overrides = None,
    overwrite: Overwrite = False,
    dry_run: DryRun = False,
    resume: Resume = False,
    publish: Annotated[
        bool, typer.Option("--publish", help="Only move a stopped run's finished results into place.")
    ] = False,
) -> None:
    """Train teachers, then a student on their noisy votes, and write what may be published to DIR/release.

    The default preset is pate-digits, or with --resume the settings of the run in DIR.
    """
    if among_ranks():
        raise UserError("hushgrad pate uses one process; run it without torchrun, and set teachers.jobs")
    out = expanded(out)
    if publish:
        if out is None or dry_run:
            raise UserError("--publish moves the results in a run's folder; give --out, and no --dry-run")

        from hushgrad.train_pate.command import publish_kept_result

        publish_kept_result(out, overwrite=overwrite)
        return
    config = _config(source, overrides, saved_in=out if resume else None)
    if out is None:
        check_out_flag(out, overwrite=overwrite, dry_run=dry_run)
    else:
        check_pate_out(out, overwrite=overwrite, resume=resume)

    from hushgrad.train_pate.command import run, show_plan

    if out is not None and not dry_run:
        run(config, out, overwrite=overwrite, resume=resume)
    else:
        show_plan(config)


def _config(source: str | None, overrides: list[str] | None, *, saved_in: Path | None) -> PateConfig:
    """Return the config that the arguments name, or else the one that the run in ``saved_in`` saved."""
    if source == "":
        raise UserError("the preset is empty; name a preset or a config")
    source, overrides = source_and_overrides(source or "", overrides, default="")
    if source or saved_in is None:
        return load_pate_config(source or DEFAULT_PATE_PRESET, overrides)
    saved = saved_pate_config(saved_in)
    if saved is None and not overrides:
        raise UserError(
            f"--out is {saved_in}, which has no PATE run to resume; check it, or name a preset or a config"
        )
    return load_pate_config(saved or DEFAULT_PATE_PRESET, overrides)

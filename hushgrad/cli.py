"""The command line. torch is imported only once the arguments have passed, so mistakes are quick."""

import sys
import warnings
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from hushgrad import __version__
from hushgrad.config import DEFAULT_PRESET, load_config, presets
from hushgrad.errors import UserError
from hushgrad.output import check_out

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"hushgrad {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Train PyTorch models with differential privacy."""


@app.command(
    short_help="Train a model by DP-SGD.",
    epilog="Example: hushgrad train digits privacy.epsilon=8 --out runs/digits",
)
def train(
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for release/ and private/.")],
    source: Annotated[
        str, typer.Argument(metavar="PRESET|FILE.yaml", help=f"Presets: {', '.join(presets())}.")
    ] = DEFAULT_PRESET,
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="KEY=VALUE", help="Settings to change.", show_default=False)
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the run in DIR once this one has finished.")
    ] = False,
) -> None:
    """Train a model by DP-SGD, and write what may be published to DIR/release."""
    overrides = overrides or []
    if "=" in source and not Path(source).is_file():
        source, overrides = DEFAULT_PRESET, [source, *overrides]
    config = load_config(source, overrides)
    out = out.expanduser()
    check_out(out, overwrite=overwrite)

    from hushgrad.train import train

    train(config, out, overwrite=overwrite)


def _fail(message: object) -> NoReturn:
    print("error:", " ".join(str(message).splitlines()), file=sys.stderr)
    sys.exit(2)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)


def main(arguments: list[str] | None = None) -> None:
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            app(arguments, prog_name="hushgrad")
        except UserError as error:
            _fail(error)
        except OSError as error:
            _fail(f"{error.filename or 'a file'}: {error.strerror or error}; check the path and the disk")

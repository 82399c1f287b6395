"""The commands, and what happens around every one of them."""

import gc
import os
import re
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Annotated

import typer

from jmoe import __version__
from jmoe.cli import console
from jmoe.cli.backends import backends
from jmoe.cli.bench import bench
from jmoe.cli.compile_cache import keeping_programs
from jmoe.cli.eval import eval
from jmoe.cli.export import export
from jmoe.cli.generate import generate
from jmoe.cli.inspect import inspect
from jmoe.cli.quantize import quantize
from jmoe.cli.serve import serve
from jmoe.cli.tune import tune
from jmoe.cli.verify import verify
from jmoe.formats.spec import ALIASES, FAMILIES

COMMANDS = (generate, eval, bench, backends, verify, inspect, quantize, export, tune, serve)

#: Options that take several values in a row, and what such a value looks like.
_LISTS = {
    "--tokens": re.compile(r"\d+"),
    "--quantize": re.compile(rf"({'|'.join([*FAMILIES, *ALIASES])})(-\w+)*", re.IGNORECASE),
}

#: Signals that end a command. They go by name, since Windows has no SIGHUP.
_ENDINGS = ("SIGTERM", "SIGHUP")

app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None)
for command in COMMANDS:
    app.command(short_help=str(command.__doc__).partition("\n")[0])(command)  # Never cut short.


def _print_version(wanted: bool) -> None:
    if wanted:
        console.say(f"jmoe {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Quantized Mixture-of-Experts for JAX."""
    # The other commands time or check the compiler's work, or compile little.
    if context.invoked_subcommand in ("generate", "eval", "quantize"):
        context.with_resource(keeping_programs())
        gc.freeze()  # Loading sets off collections, and each would walk all that JAX has imported.
        context.call_on_close(gc.unfreeze)


def _repeat_options(words: Sequence[str]) -> Iterator[str]:
    """`--tokens 1 16` to `--tokens 1 --tokens 16`, the only form that typer takes."""
    option = None
    for previous, word in zip(["", *words], words, strict=False):
        if (name := word.partition("=")[0]) in _LISTS:
            option = name
        elif option and previous != option:
            if _LISTS[option].fullmatch(word):
                yield option
            else:
                option = None
        yield word


def _one_line(message: object) -> str:
    return re.sub(r"\s+", " ", re.sub(r"(?<![:.])\s*\n\s*", "; ", str(message).strip()))


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs a command and exits. With `JMOE_TRACEBACK=1`, an error shows its traceback."""
    words = list(_repeat_options(sys.argv[1:] if arguments is None else arguments))
    # Exiting by an exception lets a command remove what it has half written.
    before = {
        ending: signal.signal(ending, lambda number, _: sys.exit(128 + number))
        for ending in signal.Signals
        if ending.name in _ENDINGS and signal.getsignal(ending) != signal.SIG_IGN  # As by nohup.
    }
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda text, *_: console.note(f"warning: {_one_line(text)}")  # type: ignore[assignment]
            typer.main.get_command(app)(words, prog_name="jmoe")
    except Exception as error:
        if os.environ.get("JMOE_TRACEBACK"):
            raise
        kind = "" if isinstance(error, ValueError | OSError) else f"{type(error).__name__}: "
        console.note(f"error: {kind}{_one_line(error)}")
        sys.exit(1)
    finally:
        for ending, handler in before.items():
            signal.signal(ending, handler)

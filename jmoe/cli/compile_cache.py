"""Makes whole models start sooner. Only a command does this, since the settings are global."""

import contextlib
import gc
from collections.abc import Iterator

import jax
import typer
from jax.experimental.compilation_cache import compilation_cache

from jmoe.backends.tuning import cache_path
from jmoe.cli import console


def speed_up_loading(command: typer.Context) -> None:
    """Until the command ends. Call it after the command's imports.

    It is for the commands that go through a whole model. The others time or check the compiler's
    work, or compile little.
    """
    command.with_resource(keeping_programs())
    gc.freeze()  # Loading sets off collections, and each would walk all that JAX has imported.
    command.call_on_close(gc.unfreeze)


@contextlib.contextmanager
def keeping_programs() -> Iterator[None]:
    """Turns on JAX's persistent cache in jmoe's folder, unless the user has set it up or off."""
    if jax.config.jax_compilation_cache_dir or not jax.config.jax_enable_compilation_cache:
        yield
        return
    folder = cache_path().with_name("programs")
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # What it holds will be run.
    except OSError as error:
        console.note(f"warning: compiled programs are not kept: {error}")
        yield
        return
    seconds = jax.config.jax_persistent_cache_min_compile_time_secs
    _configure(str(folder), 0)  # A model's programs are many, and each compiles quickly.
    try:
        yield
    finally:
        _configure(None, seconds)


def _configure(folder: str | None, least_seconds: float) -> None:
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", least_seconds)
    compilation_cache.reset_cache()  # JAX looks at the settings only once.

"""The commands keep compiled programs on disk, and the library leaves that setting alone."""

import jax
import numpy as np
import pytest
from model_support import MODELS, tiny

from jmoe.cli.app import main
from jmoe.cli.compile_cache import keeping_programs
from jmoe.models import generate

pytestmark = pytest.mark.unoptimized


@pytest.fixture(autouse=True)
def programs(tmp_path, monkeypatch):
    monkeypatch.setenv("JMOE_CACHE", str(tmp_path / "cache"))
    before = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", None)
    yield tmp_path / "cache" / "programs"
    jax.config.update("jax_compilation_cache_dir", before)


def compile_something():
    jax.jit(lambda x: x + 1)(np.float32(1))


def test_generate_keeps_programs_and_puts_the_setting_back(programs, monkeypatch):
    def compiling(*arguments, **options):
        compile_something()
        return iter([1])

    monkeypatch.setattr("jmoe.models.generation.generate", compiling)
    with pytest.raises(SystemExit, match="0"):
        main(["generate", str(MODELS / "granitemoe"), "Hi"])
    kept = set(programs.iterdir())
    assert kept and jax.config.jax_compilation_cache_dir is None
    jax.jit(lambda x: x + 2)(np.float32(1))
    assert set(programs.iterdir()) == kept


def test_the_users_own_folder_is_left_alone(programs, tmp_path):
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    with keeping_programs():
        assert jax.config.jax_compilation_cache_dir == str(tmp_path)
    assert not programs.exists()


def test_a_folder_that_cannot_be_made_is_a_warning(programs, capsys):
    programs.parent.write_text("a file")
    with keeping_programs():
        compile_something()
    assert "compiled programs are not kept" in capsys.readouterr().err


def test_another_short_prompt_compiles_nothing(caplog):
    model = tiny("granitemoe")
    list(generate(model, [1, 2, 3], max_tokens=2))
    with jax.log_compiles():
        list(generate(model, [5] * 70, max_tokens=9))
        assert not caplog.records
        compile_something()
        assert caplog.records
    assert jax.config.jax_compilation_cache_dir is None

import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.unoptimized


@pytest.mark.parametrize("page", ["layer.md", "backends.md", "training.md", "flax.md"])
def test_the_examples_in_the_docs_run(page, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (Path(__file__).parents[2] / "docs" / page).read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {})
    assert "selected" in capsys.readouterr().out

"""The manual is true: its examples run, its links arrive, and its API page is the docstrings."""

import re
import runpy
from pathlib import Path

import pytest

pytestmark = pytest.mark.unoptimized

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("**/*.md"))]
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TINY_GRANITE = ROOT / "tests/data/models/granitemoe"


def name(page):
    return page.relative_to(ROOT).as_posix()


def without_code_blocks(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text(encoding="utf-8"))


def links(page):
    """The file and the anchor of each link within the project."""
    prose = re.sub(r"(?s)(`+).*?\1", "", without_code_blocks(page))
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        yield (page.parent / path if path else page).resolve(), anchor


def anchors(page):
    """Those that GitHub makes of the page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", without_code_blocks(page))
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.fixture(scope="module")
def make_api():
    return runpy.run_path(str(DOCS / "make_api.py"))


@pytest.mark.parametrize(
    "page", [*sorted(DOCS.glob("guides/*.md")), DOCS / "reference/backends.md"], ids=name
)
def test_the_examples_run(page, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("it went online"))
    text = page.read_text(encoding="utf-8").replace(GRANITE, TINY_GRANITE.as_posix())
    exec("\n".join(re.findall(r"(?s)```python\n(.*?)```", text)), {})
    assert "selected" in capsys.readouterr().out  # Each page prints a selection.


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_to_files_and_headings(page):
    broken = [
        f"{path}#{anchor}"
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    readme, *pages = (page.resolve() for page in PAGES)
    assert set(pages) <= {path for path, _ in links(readme)}


def test_pages_that_the_source_names_exist():
    folders = (".ci", "benchmarks", "examples", "jmoe", "pallas_kernels")
    files = [f for folder in folders for f in (ROOT / folder).glob("**/*") if f.is_file()]
    text = "".join(f.read_text(encoding="utf-8") for f in files if f.suffix in ("", ".py"))
    named = set(re.findall(r"docs/[\w/-]+\.md", text))
    assert named and named <= set(map(name, PAGES))


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_source_files_that_a_page_names_exist(page):
    folders = "jmoe|pallas_kernels|cpu_kernels|configs|tests|benchmarks|examples|docs"
    named = re.findall(rf"`((?:{folders})/[\w./]*)`", page.read_text(encoding="utf-8"))
    assert [path for path in named if not (ROOT / path).exists()] == []


def test_every_public_name_has_a_docstring(make_api):
    entries = [entry for module in make_api["MODULES"] for entry in make_api["entries"](module)]
    assert {"jmoe.load_layer", "jmoe.MoE.quantize"} <= {entry.name for entry in entries}
    assert [entry.name for entry in entries if not entry.docstring] == []


def test_the_api_page_is_current(make_api):
    written = make_api["PAGE"].read_text(encoding="utf-8")
    assert written == make_api["page"](), "run `python docs/make_api.py`"

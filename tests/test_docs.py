"""The documentation's examples run, and its reference pages keep up with the code."""

import enum
import inspect
import re
import runpy
from pathlib import Path

import pytest

import pypto

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]


def program(page):
    """The Python blocks of a page. All else is left blank, so that line numbers are the page's."""
    lines, indent = [], None
    for line in page.read_text(encoding="utf-8").splitlines():
        is_fence = line.lstrip().startswith("```")
        lines.append("" if is_fence or indent is None else line[indent:])
        if is_fence:
            indent = line.index("`") if line.strip() == "```python" else None
    return "\n".join(lines)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_of_a_page_run(page, tmp_path, monkeypatch):
    script = tmp_path / f"{page.stem}.py"
    script.write_text(program(page), encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    with pypto.options():
        runpy.run_path(str(script), run_name="__main__")


def test_the_page_of_operations_is_up_to_date():
    generator = runpy.run_path(str(DOCS / "generate.py"))
    written = generator["PAGE"].read_text(encoding="utf-8")
    assert written == generator["render"](), "run `python docs/generate.py`"


def test_the_reference_has_every_public_name():
    names = {name for name, value in vars(pypto).items() if not inspect.ismodule(value)}
    names |= {*dir(pypto.Tensor), *pypto.experimental.__all__}
    for value in vars(pypto).values():
        if isinstance(value, enum.EnumType):
            names |= set(value.__members__)
    text = "".join((DOCS / page).read_text("utf-8") for page in ("language.md", "operations.md"))
    code = re.findall(r"`([^`\n]+)`", text)
    listed = set(re.findall(r"\w+", " ".join(code)))
    assert sorted(name for name in names - listed if not name.startswith("_")) == []

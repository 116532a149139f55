"""The documentation's examples run, and its reference pages keep up with the code."""

import enum
import inspect
import re
import runpy
from pathlib import Path

import pytest

import pypto
from pypto.compat import options_schema

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
REFERENCE = "api.md", "ascend.md", "language.md", "operations.md"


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
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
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
    names.update(*options_schema.GROUPS.values())
    text = "".join((DOCS / page).read_text("utf-8") for page in REFERENCE)
    code = re.findall(r"`([^`\n]+)`", text)
    listed = set(re.findall(r"\w+", " ".join(code)))
    assert sorted(name for name in names - listed if not name.startswith("_")) == []


def test_every_environment_variable_is_listed():
    sources = [*(ROOT / "src").rglob("*.py"), *(ROOT / "src").rglob("*.h")]
    reading = r"""(?:environ\.get\(|environ\[|getenv\(|_choice\()["'](\w+)"""
    read = {name for file in sources for name in re.findall(reading, file.read_text("utf-8"))}
    text = (ROOT / "README.md").read_text("utf-8") + (DOCS / "api.md").read_text("utf-8")
    assert {name for name in read if f"`{name}`" not in text} == {"PYPTO_VERIFY_IR"}  # private


def test_the_code_that_contributors_are_shown_is_in_the_project():
    text = (DOCS / "contributing.md").read_text("utf-8")
    quotes = re.findall(r"```diff\n\+\+\+ (\S+)\n(.*?)```", text, re.S)
    assert len(quotes) == text.count("```diff")
    for file, lines in quotes:
        source = (ROOT / file).read_text("utf-8").splitlines()
        assert [line for line in lines.splitlines() if line[1:] not in source] == []


@pytest.mark.parametrize("page", [*PAGES, ROOT / "examples" / "README.md"], ids=lambda x: x.name)
def test_links_lead_somewhere(page):
    def exists(file, heading):
        target = page.parent / file if file else page
        if not (heading and target.exists()):
            return target.exists()
        titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
        return heading in (re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in titles)

    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text("utf-8"), flags=re.S)
    links = re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose)
    assert [link for link in links if not exists(*link)] == []

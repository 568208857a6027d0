"""The manual names only what exists: pages, headings, files, options, symbols and default values."""

import inspect
import re
import shlex
from itertools import pairwise
from pathlib import Path
from pkgutil import resolve_name
from string import Template
from typing import get_args

import pytest
from formats.record import printed
from markdown_it import MarkdownIt

from geoscaffold.cli import parser
from geoscaffold.training.policy import PolicyModule

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())


def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text("utf-8"))


def links(page):
    inline = (child for token in tokens(page) for child in token.children or [])
    targets = (child.attrs.get("href") or child.attrs.get("src") for child in inline)
    return [target for target in targets if target and "://" not in target]


def anchors(page):
    titles = (title.content for opening, title in pairwise(tokens(page)) if opening.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def rows(name, column):
    """The rows, by column title, of the tables on a page that have this column."""
    for table in re.findall(r"(?m)(?:^\|.*\n)+", (ROOT / "docs" / name).read_text("utf-8")):
        titles, _, *body = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
        if column in titles:
            yield from (dict(zip(titles, cells, strict=True)) for cells in body)


@every_page
def test_links_lead_somewhere(page):
    def resolves(link):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        return target.exists() and (not anchor or anchor in anchors(target))

    assert [link for link in links(page) if not resolves(link)] == []


@every_page
def test_the_files_that_it_names_exist(page):
    named = re.findall(r"(?<![\w/])(?:configs|tests|benchmarks|backbones|examples)/[a-z][\w./-]*\w", page.read_text())
    assert [name for name in named if "NAME" not in name and not (ROOT / name).exists()] == []


@every_page
def test_its_commands_parse(page):
    variables = {}
    for block in (token.content for token in tokens(page) if token.type == "fence" and token.info in ("sh", "bash")):
        for line in block.replace("\\\n", " ").splitlines():
            if assigned := re.fullmatch(r"([A-Z0-9]+)=(.*)", line):
                variables[assigned[1]] = assigned[2].strip('"')
            elif line.startswith("geoscaffold plan "):
                assert "It fits." in printed(*shlex.split(line, comments=True)[1:])
            elif line.startswith("geoscaffold "):
                _, name, *options = shlex.split(Template(line).substitute(variables), comments=True)
                parser(name).parse_args(options, exit_on_error=False, print_error=False)


def test_the_readme_says_how_little_of_an_instruction_its_policies_use():
    assert "docs/results.md#which-words-the-policies-use" in links(ROOT / "README.md")
    assert "follow instructions" not in (ROOT / "README.md").read_text()


def test_the_index_lists_every_page():
    assert {*links(ROOT / "docs/README.md"), "README.md"} == {page.name for page in PAGES}


@pytest.mark.parametrize("name", ["papers.md", "architecture.md"])
def test_the_code_that_it_names_exists(name):
    symbols = [symbol for row in rows(name, "Code") for symbol in re.findall("`(.+?)`", row["Code"])]
    assert symbols
    for symbol in symbols:
        assert callable(resolve_name(f"geoscaffold.{symbol}"))


def test_every_equation_of_both_papers_has_a_row():
    numbers = [row["Equation"].partition(",")[0] for row in rows("papers.md", "Equation")]
    assert [int(number) for number in numbers if number.isdecimal()] == [*range(1, 10), *range(1, 13)]


def test_our_values_are_the_defaults():
    stated = {row["Ours"].strip("`"): float(row["Value"]) for row in rows("papers.md", "Ours")}
    assert stated
    for name, value in stated.items():
        _, group, setting = name.split(".")
        kind = inspect.signature(PolicyModule).parameters[group].annotation
        assert getattr((get_args(kind) or [kind])[0](), setting) == value, name

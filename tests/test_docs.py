"""The manual's links and source paths resolve, and its specs and commands are ones that Everstep takes."""

import re
import shlex

import pytest
import typer.main

from everstep.api.cli.main import app
from everstep.service.spec.documents import parse_document
from everstep.service.spec.loading import parse_spec
from tests.support.specs import ROOT

GUIDES = sorted((ROOT / "docs/guides").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md")), *GUIDES]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def each(pages):
    return pytest.mark.parametrize("page", list(pages), ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return FENCED.sub("", page.read_text())


def blocks(page, language):
    return [text for found, text in FENCED.findall(page.read_text()) if found == language]


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = (page.parent / path).resolve() if path else page
    return target.is_relative_to(ROOT.resolve()) and target.exists() and (not anchor or anchor in anchors(target))


@each(PAGES)
def test_every_relative_link_and_anchor_resolves(page):
    links = re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page))
    assert [link for link in links if not resolves(page, link)] == []


@pytest.mark.parametrize("link", ["absent.md", "spec.md#absent", "#absent", "../.."])
def test_broken_link_is_noticed(link):
    assert resolves(ROOT / "docs/data.md", "steering.md#fork_from")
    assert not resolves(ROOT / "docs/data.md", link)


@each(page for page in PAGES if page.name != "CHANGELOG.md")
def test_every_source_path_exists(page):
    paths = re.findall(r"`((?:api|service|workers|tests|benchmarks|docker|docs)/[\w./-]*)`", prose(page))
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_readme_links_to_every_page():
    readme, *others = PAGES
    assert [page.name for page in others if f"]({page.relative_to(ROOT)})" not in readme.read_text()] == []


@each(page for page in PAGES if page in GUIDES or re.search(r"^```yaml\nname:", page.read_text(), re.MULTILINE))
def test_every_complete_spec_parses(page, tmp_path):
    documents = [parse_document(text.encode(), page.name) for text in blocks(page, "yaml")]
    # A guide shows only whole specs. A reference page also shows single sections.
    complete = [document for document in documents if page in GUIDES or "name" in document]
    assert complete
    for document in complete:
        assert parse_spec(document, tmp_path).name == document["name"]


@each(GUIDES)
def test_guides_use_only_commands_and_options_that_exist(page):
    script = "".join(blocks(page, "sh")).replace("\\\n", " ")
    calls = re.findall(r"(?<![\w/])everstep ([^#&;)\n]+)", script)
    assert calls
    for call in calls:
        command, words = typer.main.get_command(app), shlex.split(call)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        options = {name for parameter in command.params for name in parameter.opts}
        assert {word for word in words if word.startswith("--")} <= options, call

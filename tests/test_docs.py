"""The manual's examples run, and its links lead somewhere."""

import ast
import inspect
import os
import re
import sys
from pathlib import Path
from types import ModuleType
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from servicebus.testing import SagaStoreContract

ROOT = Path(__file__).parents[1]
PAGES = [
    *sorted(ROOT.glob("*.md")),
    *sorted(ROOT.glob("docs/**/*.md")),
    *sorted(ROOT.glob("samples/**/*.md")),
]
DJANGO = ROOT / "docs/django.md"
"""tests/contrib/test_django.py runs its examples."""

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def tokens_of(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def examples_of(page):
    for token in tokens_of(page):
        # Any spelling of the language counts, so that no block can opt out. Django's are a project's files.
        if token.type == "fence" and token.info.strip().lower().startswith("py") and page != DJANGO:
            source = "\n" * (token.map[0] + 1) + token.content  # Tracebacks then give the page's own lines.
            yield compile(source, str(page), "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)


async def finish(result):
    if inspect.isawaitable(result):
        await result


async def run_examples(page, monkeypatch):
    # Dataclasses and handlers' annotations are resolved through sys.modules.
    module = ModuleType("docs_" + re.sub(r"\W", "_", page.stem))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    tests = []
    for example in examples_of(page):
        await finish(eval(example, vars(module)))
        # Gathered after each block, since a later one may use the name again.
        for name, value in vars(module).items():
            if name.startswith("test_") and callable(value) and value not in tests:
                tests.append(value)
    for test in tests:
        await finish(test())
    return module


def anchors_of(page):
    tokens = tokens_of(page)
    titles = (tokens[i + 1].content for i, token in enumerate(tokens) if token.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def broken_links_of(page):
    broken = []
    for token in tokens_of(page):
        for child in token.children or ():
            link = child.attrs.get("href") or child.attrs.get("src")
            if not link or (url := urlsplit(link)).scheme:
                continue
            target = page.parent / unquote(url.path) if url.path else page
            if not target.exists() or (
                url.fragment and target.suffix == ".md" and unquote(url.fragment) not in anchors_of(target)
            ):
                broken.append(link)
    return broken


@each_page
async def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("SERVICEBUS_")]:
        monkeypatch.delenv(name)

    await run_examples(page, monkeypatch)


class TestTheManualsOwnStore(SagaStoreContract):
    @pytest.fixture
    async def store(self, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        return (await run_examples(ROOT / "docs" / "stores.md", monkeypatch)).DictStore()


@each_page
def test_relative_links_resolve(page):
    assert broken_links_of(page) == []


@pytest.mark.parametrize(
    "text",
    [
        "```python\nx = 1\n```\n```python\nassert x == 2\n```",
        "```py skip\nassert False\n```",
        "- In a list:\n\n  ```python\n  assert False\n  ```",
        "```python\nasync def fail():\n    assert False\nawait fail()\n```",
        "```python\nasync def test_it():\n    assert False\n```\n```python\ndef test_it(): ...\n```",
    ],
)
async def test_a_wrong_example_is_noticed(text, tmp_path, monkeypatch):
    page = tmp_path / "page.md"
    page.write_text(text)

    with pytest.raises(AssertionError):
        await run_examples(page, monkeypatch)


def test_a_broken_link_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# The `Bus`\n[a](#the-bus) [b](page.md#the-car) [c](gone.md) [d](https://example.com/x)")

    assert broken_links_of(page) == ["page.md#the-car", "gone.md"]

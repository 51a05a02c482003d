import importlib
import re
from pathlib import Path

from tests.release.surface import MODULES, SNAPSHOT, extended, lines, names

ROOT = Path(__file__).parents[2]


def test_the_public_api_is_its_snapshot():
    promised, present = set(SNAPSHOT.read_text(encoding="utf-8").splitlines()), set(lines())

    assert not sorted(promised - present), "These are promised. They may only gain optional arguments."
    assert not sorted(present - promised), "To promise these for good: python -m tests.release.surface"


def test_new_lines_join_the_snapshot_and_no_promised_one_moves_or_goes():
    assert extended(["c", "gone", "a"], ["first", "a", "b", "c"]) == ["first", "c", "gone", "a", "b"]


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    sections = dict(re.findall(r"^## `([\w.]+)`\n(.*?)(?=^## |\Z)", reference, re.MULTILINE | re.DOTALL))

    missing = [
        f"{module}.{name}"
        for module in MODULES
        for name in importlib.import_module(module).__all__
        if not re.search(rf"`{name}\b", sections[module])
    ]
    assert missing == []


def test_the_reference_has_every_public_member_and_argument():
    reference = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    listed = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", reference))))

    # A few are never written out: an ASGI call's, and the names of **keywords.
    promised = {word for line in names() if "__" not in line for word in _words_of(line)} - {"by", "options"}
    assert sorted(promised - listed) == []


def _words_of(line):
    path, arguments = re.match(r"(?:class |async )?(\(?[\w.)]+)(\(.*)?", line).groups("")
    without_defaults = re.sub(r"=[\w.]+\(.*?\)", "=", arguments)
    return [path.rpartition(".")[2], *re.findall(r"(?:^\(|, )\**([a-z_]+)(?=[,=)])", without_defaults)]

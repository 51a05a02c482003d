"""The sum of the long proof can fail."""

import subprocess
from dataclasses import replace

import pytest

from tests.chaos.books import LOST
from tests.chaos.parts import proof_parts
from tests.chaos.results import (
    FAULTS,
    MESSAGES,
    PROOF,
    Refused,
    Saved,
    Source,
    check_one_tree,
    read,
    shortfalls,
    source,
    summary,
)
from tests.chaos.run import LONG

NOW = Source("abc1234", ["tree"])
NAMES = [part.name for part in proof_parts(1)]


@pytest.fixture
def attempts():
    figures = {MESSAGES: 35_000, FAULTS: LONG.faults}
    return [Saved(it.name, it.stack, it.seed, NOW.commit, NOW.tree, 60, figures) for it in proof_parts(1)]


def test_the_saved_parts_add_up_to_the_proof_and_name_their_commit(attempts, tmp_path):
    for it in attempts:
        it.write(tmp_path)

    check_one_tree(saved := read(tmp_path), NOW)
    assert list(shortfalls(saved, NAMES, PROOF)) == []
    assert all(text in summary(saved) for text in ("30 parts, at commit abc1234", "1,050,000", "1,020"))


def test_a_missing_part_and_the_totals_are_named(attempts):
    assert list(shortfalls(attempts[:-1], NAMES, PROOF)) == ["no result for sqlite-3", "986 faults of 1,000"]


def test_a_part_that_is_run_again_counts_once_and_its_failure_stays_in_the_sum(attempts, tmp_path):
    replace(attempts[-1], failure="late canaries").write(tmp_path)
    assert list(shortfalls(read(tmp_path), ["sqlite-3"], {})) == ["sqlite-3 failed"]

    attempts[-1].write(tmp_path)
    assert list(shortfalls(read(tmp_path), ["sqlite-3"], {FAULTS: 35})) == ["34 faults of 35"]
    assert "FAILED: sqlite-3" in summary(read(tmp_path))


def test_no_later_attempt_makes_up_for_wrong_books(attempts):
    wrong = replace(attempts[-1], figures={LOST: 1}, failure=LOST)

    assert list(shortfalls([wrong, *attempts], NAMES, PROOF)) == ["the books of sqlite-3 were wrong"]


@pytest.mark.parametrize("tree", [["another"], None])
def test_mixed_source_trees_are_refused(attempts, tree):
    attempts[-1].tree = tree

    with pytest.raises(Refused, match="sqlite-3"):
        check_one_tree(attempts, NOW)


def test_a_change_to_the_code_is_another_tree_and_one_to_the_manual_is_not(tmp_path):
    def commit(path, text):
        (tmp_path / path).write_text(text)
        settings = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
        for command in (["init"], ["add", "."], [*settings, "commit", "--message", path]):
            subprocess.run(["git", *command], cwd=tmp_path, check=True, capture_output=True)
        return source(tmp_path)

    (tmp_path / "servicebus").mkdir()
    first = commit("servicebus/bus.py", "1")
    assert commit("README.md", "1").tree == first.tree
    assert commit("servicebus/bus.py", "2").tree not in (first.tree, None)

    (tmp_path / "servicebus/bus.py").write_text("3")
    with pytest.raises(Refused, match="uncommitted"):
        check_one_tree([], source(tmp_path))

"""What a run found, as it is saved and printed, and the sum over many."""

import json
import subprocess
from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path

from tests.chaos.books import KINDS
from tests.chaos.canaries import BOUND, LATE
from tests.chaos.customers import BURST

ROOT = Path(__file__).parents[2]
MESSAGES, FAULTS = "messages applied", "faults"
PROOF = {MESSAGES: 1_000_000, FAULTS: 1_000}
# All that a run executes. A commit that changes nothing here leaves saved results valid.
_SOURCE = (
    "servicebus",
    "pyproject.toml",
    "tests/chaos",
    "tests/servers",
    "tests/hosting/project.py",
    "tests/waiting.py",
)


class Refused(Exception):
    """The results would not be those of one source tree."""


@dataclass
class Source:
    commit: str
    tree: list[str] | None
    """Git's hash of each path that a run executes, or None if they have uncommitted changes."""


def source(root=ROOT):
    def git(*arguments):
        return subprocess.run(["git", *arguments], cwd=root, capture_output=True, text=True).stdout.strip()

    tree = git("ls-tree", "HEAD", "--", *_SOURCE).splitlines()
    is_committed = tree and not git("status", "--porcelain", "--", *_SOURCE)
    return Source(git("rev-parse", "--short", "HEAD"), tree if is_committed else None)


@dataclass
class Saved:
    """One attempt at one part."""

    part: str
    stack: str
    seed: int
    commit: str
    tree: list[str] | None
    seconds: float
    figures: dict[str, int] = field(default_factory=dict)
    faults: dict[str, int] = field(default_factory=dict)
    slowest_canary: float = 0
    failure: str = ""

    def write(self, folder):
        attempt = len(list(folder.glob(f"{self.part}.*.json"))) + 1
        draft = folder / f"{self.part}.draft"
        draft.write_text(json.dumps(asdict(self), indent=1))
        draft.replace(folder / f"{self.part}.{attempt:03}.json")


def read(folder):
    """Each part's attempts come oldest first."""
    return [Saved(**json.loads(file.read_text())) for file in sorted(folder.glob("*.json"))]


def figures(result):
    books = result.books
    outcomes = Counter(transfer.outcome for transfer in books.transfers.values())
    return {
        MESSAGES: books.applied,
        "sent twice on purpose": result.repeats,
        "transfers": len(books.requests),
        **{f"  {outcome}": outcomes[outcome] for outcome in ("paid", "declined", "refunded")},
        "events that came again": len(books.events) - len({event.stamp for _, event in books.events}),
        FAULTS: result.faults.total(),
        f"bursts of {BURST} for one saga": len(result.bursts),
        f"  with {BURST} applied": result.bursts.count(BURST),
        **{kind: len(result.findings.get(kind, ())) for kind in (*KINDS, LATE)},
    }


def report(stack, result):
    lines = [f"\n{stack}, in {result.seconds:.0f} s", *_table(figures(result))]
    lines += [f"  {count} x {name}" for name, count in result.faults.items()]
    lines += [f"  slowest canary: {max(result.delays.values()):.1f} s, of {BOUND:.0f} s allowed"]
    lines += [f"  {delay:6.1f} s {occasion}" for occasion, delay in result.delays.items()]
    lines += [f"  {kind.upper()}: {text}" for kind, texts in result.findings.items() for text in texts[:10]]
    return "\n".join(lines)


def check_one_tree(attempts, now):
    """Refuses unless all of them ran the source that is checked out."""
    if now.tree is None:
        raise Refused("A proof names its commit, and the source has uncommitted changes. Commit them.")
    if others := [it for it in attempts if it.tree != now.tree]:
        ran = ", ".join(f"{it.part} at {it.commit if it.tree else 'changed source'}" for it in others)
        raise Refused(
            f"These ran another source tree than that of {now.commit}: {ran}. "
            "Check that one out, or move their results away."
        )


def summary(attempts):
    latest = _latest(attempts).values()
    commits = sorted({it.commit + ("" if it.tree else " with changes") for it in attempts})
    lines = [f"\nThe sum of {len(latest)} parts, at commit {' and '.join(commits)}"]
    lines += [f"  {'':<28}{'parts':>9}{'messages':>11}{'faults':>9}{'minutes':>9}  slowest canary"]
    for stack in sorted({it.stack for it in latest}):
        parts = [it for it in latest if it.stack == stack]
        total, minutes = _total(it.figures for it in parts), sum(it.seconds for it in parts) / 60
        lines += [
            f"  {stack:<28}{len(parts):>9}{total[MESSAGES]:>11,}{total[FAULTS]:>9,}{minutes:>9.1f}"
            f"  {max(it.slowest_canary for it in parts):.1f} s"
        ]
    lines += ["", *_table(_total(it.figures for it in latest)), ""]
    lines += [f"  {count} x {name}" for name, count in _total(it.faults for it in latest).most_common()]
    lines += [f"  FAILED: {it.part}, with seed {it.seed}: {it.failure}" for it in attempts if it.failure]
    return "\n".join(lines)


def shortfalls(attempts, parts, at_least):
    """Why these attempts do not pass. A later attempt never makes up for wrong books."""
    latest = _latest(attempts)
    if missing := [part for part in parts if part not in latest]:
        yield f"no result for {', '.join(missing)}"
    for it in attempts:
        if any(it.figures.get(kind) for kind in KINDS):
            yield f"the books of {it.part} were wrong"
        elif it.failure and it is latest[it.part]:
            yield f"{it.part} failed"
    total = _total(it.figures for it in latest.values())
    for name, count in at_least.items():
        if total[name] < count:
            yield f"{total[name]:,} {name} of {count:,}"


def _latest(attempts):
    return {it.part: it for it in attempts}


def _total(counts):
    total = Counter()
    for each in counts:
        total.update(each)
    return total


def _table(counts):
    return [f"  {name:<28}{count:>9,}" for name, count in counts.items()]

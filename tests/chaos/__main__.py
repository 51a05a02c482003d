"""`python -m tests.chaos`: it exits with 0 if every check holds."""

import argparse
import random
import signal
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from tests.chaos.parts import PROOF_ROUNDS, Part, proof_parts, run_side_by_side
from tests.chaos.results import PROOF, ROOT, Refused, check_one_tree, read, shortfalls, source, summary
from tests.chaos.run import LONG, SHORT
from tests.chaos.stacks import STACKS


def parse():
    parser = argparse.ArgumentParser(
        prog="python -m tests.chaos", description="Money transfers under faults."
    )
    add = parser.add_argument
    add("--stack", action="append", choices=STACKS, help="may be repeated (default: all)")
    add("--fault", action="append", default=[], help="only this kind; may be repeated")
    add("--without", action="append", default=[], help="not this kind; may be repeated")
    add("--long", action="store_true", help=f"{LONG.faults} faults on each stack")
    add("--faults", type=int, help="how many in each run")
    add("--transfers", type=int, help="at least this many in each run")
    add("--jobs", type=int, default=3, help="how many runs go side by side (default: 3)")
    add("--seed", type=int, default=random.randrange(10**6), help="for the load and faults")
    add = parser.add_argument_group("the long proof").add_argument
    add("--proof", action="store_true", help=f"{PROOF_ROUNDS} long runs on each stack; repeat it to resume")
    add("--part", action="append", help="only this one, such as sqlite-2, even if it has a result")
    add("--sum", action="store_true", help="run nothing, and add up the saved results")
    add("--results", type=Path, default=ROOT / ".chaos", help="where they are saved (default: .chaos)")
    options = parser.parse_args()
    options.proof |= options.sum or bool(options.part)
    names = [part.name for part in proof_parts(0)]
    if unknown := set(options.part or ()) - set(names):
        parser.error(f"There is no part {', '.join(sorted(unknown))}. Choose from {', '.join(names)}.")
    return options


def size_of(options):
    size = LONG if options.long or options.proof else SHORT
    counts = {"faults": options.faults or size.faults, "transfers": options.transfers or size.transfers}
    return replace(size, only=options.fault, without=options.without, **counts)


def run_once(options):
    parts = [Part(stack, stack, options.seed) for stack in options.stack or reversed(STACKS)]
    with tempfile.TemporaryDirectory() as folder:
        run_side_by_side(parts, size_of(options), Path(folder), options.jobs)
        attempts = read(Path(folder))
    if len(attempts) > 1:
        print(summary(attempts), end="\n\n")
    wrong = list(shortfalls(attempts, [part.name for part in parts], {}))
    verdict = f"FAILED: {'; '.join(wrong)}" if wrong else "The books are right and the canaries on time"
    print(f"{verdict}, with --seed {options.seed}.")
    return not wrong


def prove(options):
    """A run of some parts passes if they do. The whole proof and its sum must reach the totals too."""
    options.results.mkdir(parents=True, exist_ok=True)
    check_one_tree(attempts := read(options.results), source())
    every = proof_parts(options.seed)
    chosen = [it for it in every if it.stack in (options.stack or STACKS)]
    chosen = [it for it in chosen if it.name in (options.part or [it.name])]
    if not options.sum:
        done = () if options.part else {it.part for it in attempts}
        to_run = [it for it in chosen if it.name not in done]
        print(f"{len(to_run)} of {len(every)} parts to run. Results go to {options.results}.", flush=True)
        run_side_by_side(to_run, size_of(options), options.results, options.jobs)
        check_one_tree(attempts := read(options.results), source())
    if attempts:
        print(summary(attempts), end="\n\n")
    lacking = list(shortfalls(attempts, [it.name for it in every], PROOF))
    print(f"The proof is not complete: {'; '.join(lacking)}." if lacking else "The proof holds.")
    if options.sum or chosen == every:
        return not lacking
    names = [it.name for it in chosen]
    return not list(shortfalls([it for it in attempts if it.part in names], names, {}))


def main():
    options = parse()
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    if not options.sum:
        print(f"Seed {options.seed}", flush=True)
    try:
        return 0 if (prove if options.proof else run_once)(options) else 1
    except Refused as refusal:
        return str(refusal)
    except KeyboardInterrupt:
        return "Stopped. The same command resumes the proof." if options.proof else "Stopped."


if __name__ == "__main__":
    sys.exit(main())

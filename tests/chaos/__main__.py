"""`python -m tests.chaos`: the stacks run side by side, and it exits with 0 if every check holds."""

import argparse
import asyncio
import logging
import random
import shutil
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from tests.chaos.books import KINDS
from tests.chaos.canaries import BOUND, LATE
from tests.chaos.customers import BURST
from tests.chaos.run import LONG, SHORT, run
from tests.chaos.stacks import STACKS


def figures(result):
    books = result.books
    outcomes = Counter(transfer.outcome for transfer in books.transfers.values())
    return {
        "messages applied": books.applied,
        "sent twice on purpose": result.repeats,
        "transfers": len(books.requests),
        **{f"  {outcome}": outcomes[outcome] for outcome in ("paid", "declined", "refunded")},
        "events that came again": len(books.events) - len({event.stamp for _, event in books.events}),
        "faults": result.faults.total(),
        f"bursts of {BURST} for one saga": len(result.bursts),
        f"  with {BURST} applied": result.bursts.count(BURST),
        **{kind: len(result.findings.get(kind, ())) for kind in (*KINDS, LATE)},
    }


def table(counts):
    return [f"  {name:<28}{count:>9,}" for name, count in counts.items()]


def report(stack, result):
    lines = [f"\n{stack}, in {result.seconds:.0f} s", *table(figures(result))]
    lines += [f"  {count} x {name}" for name, count in result.faults.items()]
    lines += [f"  slowest canary: {max(result.delays.values()):.1f} s, of {BOUND:.0f} s allowed"]
    lines += [f"  {delay:6.1f} s {occasion}" for occasion, delay in result.delays.items()]
    lines += [f"  {kind.upper()}: {text}" for kind, texts in result.findings.items() for text in texts[:10]]
    return "\n".join(lines)


async def passes(stack, size, seed, totals):
    began, folder = time.monotonic(), Path(tempfile.mkdtemp(prefix="servicebus-chaos-"))

    def say(text):
        print(f"{time.monotonic() - began:4.0f} s  {stack}: {text}", flush=True)

    try:
        result = await run(stack, size, seed, folder, say)
    except Exception:
        say(f"FAILED to finish. The workers' logs are in {folder}.\n{traceback.format_exc()}")
        return False
    print(report(stack, result), end="\n\n", flush=True)
    totals.update(figures(result))
    if result.findings:
        say(f"FAILED. The workers' logs are in {folder}.")
        return False
    shutil.rmtree(folder)
    return True


async def all_pass(stacks, size, seed):
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(8 * len(stacks)))
    totals = Counter()
    verdicts = await asyncio.gather(*(passes(stack, size, seed, totals) for stack in stacks))
    if len(stacks) > 1:
        print("All the stacks that finished", *table(totals), sep="\n", end="\n\n")
    return all(verdicts)


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.chaos", description="Money transfers under faults."
    )
    parser.add_argument("--stack", action="append", choices=STACKS, help="may be repeated (default: all)")
    parser.add_argument("--fault", action="append", default=[], help="only this kind; may be repeated")
    parser.add_argument("--without", action="append", default=[], help="not this kind; may be repeated")
    parser.add_argument("--long", action="store_true", help=f"{LONG.faults} faults on each stack")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="for the load and faults")
    options = parser.parse_args()
    # The customers' own connections suffer the faults too, and would say so.
    logging.disable(logging.WARNING)
    print(f"Seed {options.seed}", flush=True)
    size = replace(LONG if options.long else SHORT, only=options.fault, without=options.without)
    passed = asyncio.run(all_pass(options.stack or list(STACKS), size, options.seed))
    verdict = "The books are right and the canaries on time" if passed else "FAILED"
    print(f"{verdict}, with --seed {options.seed}.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())

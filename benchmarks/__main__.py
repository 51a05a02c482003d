import argparse
import sys

import uvloop

from benchmarks.report import Report, WrongResult
from benchmarks.rig import Rig
from benchmarks.scenarios import (
    chain,
    churn,
    crowd,
    footprint,
    history,
    hot,
    hung,
    idle,
    latency,
    limit,
    migrate,
    plain,
    postgres,
    scale,
    scatter,
    search,
    sqlite,
    timeouts,
)

SCENARIOS = {
    module.__name__.rpartition(".")[2]: module.run
    for module in (
        *(chain, postgres, plain, churn, sqlite, history, latency),
        *(hot, crowd, hung, timeouts, idle, footprint, scale, scatter, search, limit, migrate),
    )
}


async def measure(names: list[str], rig: Rig, report: Report) -> None:
    for name in names:
        await SCENARIOS[name](rig, report)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="servicebus beside its peers.")
    parser.add_argument("scenarios", nargs="*", help=f"any of {', '.join(SCENARIOS)}; all by default")
    parser.add_argument("--rounds", type=int, default=5, help="how often each contender takes its turn")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every count, for a quick look")
    arguments = parser.parse_args()
    if unknown := set(arguments.scenarios) - set(SCENARIOS):
        parser.error(f"there is no scenario {unknown.pop()!r}; choose from {', '.join(SCENARIOS)}")
    report = Report()
    with Rig(arguments.rounds, arguments.scale) as rig:
        try:
            uvloop.run(measure(arguments.scenarios or list(SCENARIOS), rig, report))
        except WrongResult as error:
            sys.exit(str(error))
    report.print()


main()

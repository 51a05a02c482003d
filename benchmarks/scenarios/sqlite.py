"""The chain with no servers."""

from benchmarks.report import Report
from benchmarks.rig import Rig
from benchmarks.scenarios.chain import SAGAS, race, race_dbos


async def run(rig: Rig, report: Report) -> None:
    ours, theirs = [], []
    for _ in rig.rounds:
        async with rig.track("sqlite") as track:
            ours.append(await race(track, "ours", rig.sized(SAGAS)))
        async with rig.track("sqlite") as track:
            theirs.append(await race_dbos(track, rig.sized(SAGAS // 4)))
    rate = report.figure("Chain on SQLite, servicebus", ours, "sagas/s")
    peer = report.figure("Chain on SQLite, DBOS", theirs, "sagas/s")
    report.target("SQLite against DBOS", rate / peer, "at least", 5)

"""servicebus on PostgreSQL, alone and with RabbitMQ in between. DBOS has no broker."""

from collections import defaultdict

from benchmarks.report import Report
from benchmarks.rig import Rig
from benchmarks.scenarios import latency
from benchmarks.scenarios.chain import SAGAS, race, race_dbos
from benchmarks.track import new_keys

STACKS = {"alone": "postgresql alone", "with RabbitMQ": "postgresql"}


async def run(rig: Rig, report: Report) -> None:
    rates, times = defaultdict(list), defaultdict(list)
    for _ in rig.rounds:
        for name, stack in STACKS.items():
            async with rig.track(stack) as track:
                rates[name].append(await race(track, "ours", rig.sized(SAGAS)))
            async with rig.track(stack) as track, track.ready("ours") as running:
                running.fire()
                await latency.median_of(track, latency.starts(new_keys(latency.WARM_UP)))
                keys = new_keys(rig.sized(latency.MESSAGES))
                times[name].append(await latency.median_of(track, latency.starts(keys)))
        async with rig.track("postgresql alone") as track:
            rates["DBOS"].append(await race_dbos(track, rig.sized(SAGAS // 4)))
    rate = {it: report.figure(f"Chain on PostgreSQL, {it}", runs, "sagas/s") for it, runs in rates.items()}
    took = {it: report.figure(f"Latency on PostgreSQL, {it}", runs, "ms") for it, runs in times.items()}
    for name, wanted in (("alone", 6), ("with RabbitMQ", 4)):
        report.target(f"PostgreSQL {name} against DBOS", rate[name] / rate["DBOS"], "at least", wanted)
    report.target("Latency alone, against RabbitMQ", took["alone"] / took["with RabbitMQ"], "at most", 1.5)

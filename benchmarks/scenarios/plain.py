"""Messages with an empty handler and no saga, on PostgreSQL alone, beside two job queues."""

from collections import defaultdict

from benchmarks.report import Report, expect
from benchmarks.rig import Rig

JOBS = {"servicebus": 30_000, "PgQueuer": 30_000, "Procrastinate": 3000}


async def run(rig: Rig, report: Report) -> None:
    rates = defaultdict(list)
    for _ in rig.rounds:
        for name, jobs in JOBS.items():
            count = rig.sized(jobs)
            settings = {"BENCH_LIBRARY": name.lower(), "BENCH_JOBS": str(count)}
            async with rig.track("postgresql alone") as track, track.ready("jobs", **settings) as running:
                running.fire()
                each_once, *seconds = (await running.lines[0][0].readline()).split()
            expect(f"Whether {name} handled each job once", each_once, b"True")
            sending, handling = map(float, seconds)
            rates[name, "sent"].append(count / sending)
            rates[name, "handled"].append(count / handling)
            rates[name, "sent and handled"].append(count / (sending + handling))
    rate = {it: report.figure(f"Plain, {', '.join(it)}", runs, "messages/s") for it, runs in rates.items()}
    ours, *peers = (rate[name, "sent and handled"] for name in JOBS)
    report.target("Plain messages against the faster job queue", ours / max(peers), "at least", 1)

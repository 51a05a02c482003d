"""The chain with history, as by default, and without."""

from benchmarks.contenders import gun
from benchmarks.report import Report, expect
from benchmarks.rig import Rig
from benchmarks.scenarios import chain
from benchmarks.track import Track
from servicebus.ports.store import ISagaListing
from servicebus.stores import store_from_url


async def run(rig: Rig, report: Report) -> None:
    for database in ("MongoDB", "SQLite"):
        rates: dict[str, list[float]] = {"on": [], "off": []}
        for round in rig.rounds:
            # Each goes first in turn, since a machine's speed drifts.
            for switch in sorted(rates, reverse=bool(round % 2)):
                async with rig.track(database.lower()) as track:
                    rate = await chain.race(track, "ours", rig.sized(chain.SAGAS), BENCH_HISTORY=switch)
                    expect("Whether history was kept", await _has_history(track), switch == "on")
                rates[switch].append(rate)
        for switch, runs in rates.items():
            report.figure(f"Chain on {database}, history {switch}", runs, "sagas/s")
        ratios = [on / off for on, off in zip(rates["on"], rates["off"], strict=True)]
        report.figure(f"Chain on {database}, history on against off", ratios, "x")


async def _has_history(track: Track) -> bool:
    async with store_from_url(track.store) as store:
        assert isinstance(store, ISagaListing)
        [row] = await store.list_sagas(data_type=gun.DATA_TYPE, limit=1)
    return "history" in row.data["_saga"]

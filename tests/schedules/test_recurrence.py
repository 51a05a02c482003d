from datetime import UTC, datetime, timedelta, timezone
from itertools import islice, pairwise
from zoneinfo import ZoneInfo

import pytest

from servicebus import Bus, ConfigurationError
from servicebus.ports.clock import to_millis
from servicebus.testing import Harness
from servicebus.timers.recurrence import Recurrence
from tests.schedules.fleet import DAY, HOUR, START
from tests.schedules.ticking import Tick, tick


def ticks_after(cron, zone, start, count):
    recurrence = Recurrence.checked("It", cron, zone, None)
    first = recurrence.after(to_millis(datetime.fromisoformat(start)))
    return [f"{recurrence.local(it):%d %H:%M%z}" for it in islice(recurrence.ticks(first, 2**47), count)]


@pytest.mark.parametrize(
    ("zone", "time", "moved"),
    [
        ("Europe/Berlin", "02:30", "03-31 03:00"),
        ("America/Havana", "00:30", "03-10 01:00"),
        ("America/Santiago", "00:00", "09-08 01:00"),
        ("America/Santiago", "23:30", None),
        ("Australia/Lord_Howe", "02:15", "10-06 02:30"),
        ("Australia/Lord_Howe", "01:45", None),
    ],
)
async def test_a_year_has_one_tick_a_day(zone, time, moved):
    bus, times = Bus("app"), []
    hour, minute = time.split(":")
    bus.schedule(
        "daily",
        lambda at: times.append(at) or Tick(at),
        cron=f"{minute} {hour} * * *",
        timezone=zone,
        to="out",
    )
    start = datetime(2030, 1, 1, tzinfo=ZoneInfo(zone)).astimezone(UTC) - timedelta(seconds=1)

    async with Harness(bus, start=start) as harness:
        await harness.advance(365 * DAY)

        assert len(harness.sent) == 365
    assert [at.date() for at in times] == [(START + n * DAY).date() for n in range(365)]
    assert [f"{at:%m-%d %H:%M}" for at in times if f"{at:%H:%M}" != time] == [moved] * bool(moved)


@pytest.mark.parametrize(
    ("cron", "zone", "start", "expected"),
    [
        # The worker starts while the clock repeats its hour.
        ("30 2 * * *", "Europe/Berlin", "2030-10-27T02:10+01:00", ["28 02:30+0100"]),
        ("*/30 2 * * *", "Europe/Berlin", "2030-10-27T02:10+02:00", ["27 02:30+0200", "28 02:00+0100"]),
        ("*/20 2 * * *", "Europe/Berlin", "2030-03-31T01:00+01:00", ["31 03:00+0200", "01 02:00+0200"]),
        (
            "30 * * * *",
            "Europe/Berlin",
            "2030-10-27T02:00+02:00",
            ["27 02:30+0200", "27 02:30+0100", "27 03:30+0100"],
        ),
        ("30 * * * *", "Europe/Berlin", "2030-03-31T01:00+01:00", ["31 01:30+0100", "31 03:30+0200"]),
        ("0 */6 * * *", "America/Havana", "2030-03-09T19:00-05:00", ["10 01:00-0400", "10 06:00-0400"]),
        ("0 */6 * * *", "Australia/Lord_Howe", "2030-10-06T00:00+10:30", ["06 06:00+1100"]),
        ("0 9 * * *", "Pacific/Apia", "2011-12-29T10:00-10:00", ["31 00:00+1400", "31 09:00+1400"]),
        ("0 0 L 2 *", "UTC", "2032-01-01T00:00Z", ["29 00:00+0000", "28 00:00+0000"]),
    ],
)
def test_ticks_around_a_change_of_the_clocks(cron, zone, start, expected):
    assert ticks_after(cron, zone, start, len(expected)) == expected


@pytest.mark.parametrize("cron", ["* * * * *", "0 9 * * MON", "*/7 3 1 * *"])
def test_the_latest_tick_is_the_last_of_all(cron):
    recurrence = Recurrence.checked("It", cron, "Europe/Berlin", None)
    first = recurrence.after(to_millis(START))
    ticks = list(islice(recurrence.ticks(first, 2**47), 41))

    for tick_at, following in pairwise(ticks):
        assert recurrence.latest(first, tick_at) == recurrence.latest(first, following - 1) == tick_at


@pytest.mark.parametrize(
    ("written", "clean"),
    [
        ("@daily", "0 0 * * *"),
        (" 0\t2  * * *\n", "0 2 * * *"),
        ("0 2 ? * mon-fri", "0 2 * * 1-5"),
        ("0 2 1 * ?", "0 2 1 * *"),
        ("0 2 * January,march Monday, Thurs", "0 2 * 1,3 1,4"),
        ("0 2 * * SAT-SUN", "0 2 * * 0,6"),
    ],
)
def test_cron_as_people_write_it(written, clean):
    start = "2030-01-01T00:00Z"
    assert ticks_after(written, UTC, start, 40) == ticks_after(clean, ZoneInfo("UTC"), start, 40)


async def async_tick(at): ...


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"cron": "0 0 2 * * *"}, "6 fields.*Leave out seconds"),
        ({"cron": ""}, "0 fields"),
        ({"cron": "@reboot"}, "Use one of @hourly"),
        ({"cron": "0 24 * * *"}, "hour '24' is wrong"),
        ({"cron": "0 2 * * FUNDAY"}, "day of week 'FUNDAY' is wrong"),
        ({"cron": "0 2 * * 5L,1/2#"}, "day of week"),
        ({"cron": "0 2 30 2 *"}, "never comes"),
        ({"cron": "0 2 */30 2 MON#3"}, "never comes"),
        ({"cron": HOUR}, "use every="),
        ({"timezone": None}, "no timezone="),
        ({"timezone": "berlin"}, "Did you mean 'Europe/Berlin'"),
        ({"timezone": "new york"}, "Did you mean 'America/New_York'"),
        ({"timezone": "CET+1"}, "no IANA time zone. Name a place"),
        ({"timezone": "GMT+1"}, "Name a place"),
        ({"timezone": "localtime"}, "no IANA"),
        ({"timezone": timezone(HOUR)}, "no IANA"),
        ({"every": HOUR}, "either cron="),
        ({"cron": None}, "either cron="),
        ({"cron": None, "every": HOUR}, "remove timezone="),
        ({"cron": None, "timezone": None, "every": 60}, "Pass a timedelta"),
        ({"cron": None, "timezone": None, "every": timedelta(0)}, "from 10 ms"),
        ({"missed": "skip"}, 'Use "latest"'),
        ({"message": Tick}, "Pass an instance"),
        ({"message": "hello"}, "cannot send its message"),
        ({"message": lambda: Tick(START)}, "one argument"),
        ({"message": async_tick}, "plain `def`"),
        ({"name": "taken"}, "twice"),
    ],
)
def test_a_wrong_schedule_is_refused_with_its_cause(options, cause):
    bus, sound = Bus("app"), {"message": tick, "cron": "0 2 * * *", "timezone": "UTC"}
    bus.schedule("taken", **sound)

    with pytest.raises(ConfigurationError, match=f"^Schedule '.*{cause}"):
        bus.schedule(**{"name": "nightly"} | sound | options)


def test_a_schedule_with_no_route_or_no_shared_store_is_refused_at_start_up(monkeypatch):
    monkeypatch.delenv("SERVICEBUS_STORE", raising=False)
    unrouted, storeless = Bus("app", transport="memory://"), Bus("app", transport="amqp://localhost")
    unrouted.schedule("hourly", Tick(START), every=HOUR)
    storeless.schedule("hourly", Tick(START), every=HOUR, to="out")

    with pytest.raises(ConfigurationError, match=r"Schedule 'hourly'.*where to send Tick"):
        unrouted.check()
    with pytest.raises(ConfigurationError, match="Schedule 'hourly' needs a store"):
        storeless.check()

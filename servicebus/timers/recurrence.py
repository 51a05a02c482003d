"""When something recurs: by a cron expression in a time zone, or at an interval. Times are milliseconds."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta, tzinfo
from difflib import get_close_matches
from functools import cache
from typing import Final, Self
from zoneinfo import ZoneInfo, available_timezones

import msgspec
from cronsim import CronSim, CronSimError

from servicebus.errors import ConfigurationError, StoredFormatError
from servicebus.ports.clock import from_millis, to_millis

_MILLISECOND: Final = timedelta(milliseconds=1)
_SHORTEST: Final = 10 * _MILLISECOND
_LONGEST: Final = timedelta(days=36_500)
_FIELDS: Final = "minute, hour, day of month, month and day of week"
_NICKNAMES: Final = {
    "@HOURLY": "0 * * * *",
    "@DAILY": "0 0 * * *",
    "@MIDNIGHT": "0 0 * * *",
    "@WEEKLY": "0 0 * * 0",
    "@MONTHLY": "0 0 1 * *",
    "@YEARLY": "0 0 1 1 *",
    "@ANNUALLY": "0 0 1 1 *",
}
_LONG_NAMES: Final = re.compile(
    r"\b(JANUARY|FEBRUARY|MARCH|APRIL|JUNE|JULY|AUGUST|SEPT(EMBER)?|OCTOBER|NOVEMBER|DECEMBER"
    r"|MONDAY|TUES(DAY)?|WEDNESDAY|THURS?(DAY)?|FRIDAY|SATURDAY|SUNDAY)\b"
)


class Recurrence(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    """This is part of the stored format. It has either `cron` and `timezone`, or `every_ms`."""

    cron: str = ""
    timezone: str = ""
    every_ms: int = 0
    since: int = 0
    """The intervals count from this time."""

    @classmethod
    def checked(cls, owner: str, cron: object, timezone: object, every: object, since: int = 0) -> Self:
        """Take what a user passed. `owner` begins each error."""
        if (cron is None) == (every is None):
            raise ConfigurationError(f"{owner} needs either cron= with timezone=, or every=.")
        if cron is not None:
            return cls(_checked_cron(owner, cron), _checked_zone(owner, timezone))
        if timezone is not None:
            raise ConfigurationError(
                f"{owner} has every= and timezone=, but an interval ignores local time. "
                "Use cron= for a time of day, or remove timezone=."
            )
        if not isinstance(every, timedelta) or not _SHORTEST <= every <= _LONGEST:
            raise ConfigurationError(
                f"{owner} has every={every!r}. Pass a timedelta from 10 ms to 100 years."
            )
        return cls(every_ms=round(every / _MILLISECOND), since=since)

    @classmethod
    def read(cls, text: str) -> Self:
        try:
            return msgspec.json.decode(text, type=cls)
        except msgspec.DecodeError as error:
            raise StoredFormatError(f"The recurrence {text!r:.200} cannot be read: {error}") from None

    def write(self) -> str:
        return msgspec.json.encode(self).decode()

    def __str__(self) -> str:
        return f"{self.cron} in {self.timezone}" if self.cron else f"every {self.every_ms * _MILLISECOND}"

    def local(self, time: int) -> datetime:
        return from_millis(time).astimezone(ZoneInfo(self.timezone) if self.cron else UTC)

    def after(self, time: int) -> int:
        """Give the first tick that is later than `time`."""
        if not self.cron:
            return time + self.every_ms - (time - self.since) % self.every_ms
        # cronsim gets no zone. With one, it gives times in the past during an hour that a clock repeats.
        zone, local = ZoneInfo(self.timezone), self.local(time)
        repeated = to_millis(local.replace(fold=1)) - to_millis(local.replace(fold=0))
        matches = CronSim(self.cron, local.replace(tzinfo=None, fold=0) - repeated * _MILLISECOND)
        hourly, later = len(matches.hours) == 24, []
        for match in matches:
            instants = _instants(match, zone, hourly)
            later += [instant for instant in instants if instant > time]
            if instants and instants[0] > time:
                break
        return min(later)

    def ticks(self, first: int, until: int) -> Iterator[int]:
        """Give the tick `first`, and those that follow it, as far as they are due at `until`."""
        while first <= until:
            yield first
            first = self.after(first)

    def latest(self, first: int, until: int) -> int:
        """Give the last of `ticks`, without walking through them."""
        while (following := self.after(first)) <= until:
            middle = (following + until) // 2
            if (tick := self.after(middle)) <= until:
                first = tick
            else:
                first, until = following, middle
        return first


def _instants(local: datetime, zone: tzinfo, hourly: bool) -> list[int]:
    """Give the ticks of a local time. What runs in every hour goes on through a change, as in cron."""
    first, second = (to_millis(local.replace(tzinfo=zone, fold=fold)) for fold in (0, 1))
    if first <= second:
        return [first, second] if hourly else [first]
    if hourly:
        return []
    # The clock skips this time, and the change lies between the two readings of it.
    offset = from_millis(first).astimezone(zone).utcoffset()
    minutes = range(second, first + 1, 60_000)
    return [next(it for it in minutes if from_millis(it).astimezone(zone).utcoffset() == offset)]


def _checked_cron(owner: str, cron: object) -> str:
    has = f"{owner} has cron={cron!r:.200}"
    if not isinstance(cron, str):
        raise ConfigurationError(f'{has}. Pass text such as "0 2 * * *", or use every= for an interval.')
    text = re.sub(r"\s*,\s*", ",", cron.strip().upper())
    if text.startswith("@") and text not in _NICKNAMES:
        raise ConfigurationError(f"{has}. Use one of {', '.join(_NICKNAMES).lower()}, or every=.")
    fields = _LONG_NAMES.sub(lambda name: name[0][:3], _NICKNAMES.get(text, text)).split()
    if len(fields) != 5:
        # Taking a sixth for seconds would make "0 2 * * * *", with its one star too many, run each hour.
        more = " Leave out seconds, a year and a command. Below a minute, use every=." * (len(fields) > 5)
        raise ConfigurationError(f"{has}, which has {len(fields)} fields. Write five: {_FIELDS}.{more}")
    fields[2], fields[4] = ("*" if field == "?" else field for field in (fields[2], fields[4]))
    fields[4] = re.sub(r"(?<!SUN)-SUN\b", "-7", fields[4])
    try:
        for place, field in enumerate(fields):
            # Each is tried alone, to tell a wrong field from a date that never comes.
            CronSim(" ".join(field if it == place else "*" for it in range(5)), from_millis(0))
    except (CronSimError, ValueError, TypeError, AssertionError):
        name = re.split(", | and ", _FIELDS)[place]
        raise ConfigurationError(
            f"{has}, whose {name} {field!r:.80} is wrong. The fields are {_FIELDS}."
        ) from None
    try:
        next(CronSim(text := " ".join(fields), from_millis(0)))
    except (CronSimError, StopIteration):
        raise ConfigurationError(
            f"{has}, and that date never comes. For a month's last day, write L."
        ) from None
    return text


def _checked_zone(owner: str, timezone: object) -> str:
    name = str(timezone) if isinstance(timezone, tzinfo) else timezone
    if isinstance(name, str) and name in _zones():
        return name
    if timezone is None:
        raise ConfigurationError(f'{owner} has cron= and no timezone=. Pass "Europe/Berlin" or "UTC", say.')
    spellings = {it.lower(): zone for zone in sorted(_zones()) for it in (zone, zone.rpartition("/")[2])}
    # An offset has no near spelling: the sign in "Etc/GMT+1" is the opposite of the usual one.
    wanted = "" if re.search(r"\d", str(name)) else str(name).strip().lower().replace(" ", "_")
    near = get_close_matches(wanted[:80], spellings, n=1, cutoff=0.8)
    advice = f"Did you mean {spellings[near[0]]!r}?" if near else 'Name a place, such as "Europe/Berlin".'
    raise ConfigurationError(f"{owner} has timezone={timezone!r:.200}, which is no IANA time zone. {advice}")


@cache
def _zones() -> frozenset[str]:
    # "localtime" is another zone on each machine.
    return frozenset(available_timezones() - {"localtime"})

"""Dates, times and durations, in the forms of ISO 8601 and of .NET."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, timezone
from typing import Any
from zoneinfo import ZoneInfo

import msgspec

from servicebus.messages.codec import details
from servicebus.messages.codec.shape import Mismatch, Shape

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MINUTE = timedelta(minutes=1)
_DOTNET_DATE = re.compile(r"\\?/Date\((-?\d{1,15})(?:([+-])(\d\d):?([0-5]\d))?\)\\?/", re.ASCII)
_YEAR_FIRST = re.compile(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)([T ].+)?", re.ASCII)
_YEAR_LAST = re.compile(r"\d\d?[-/.]\d\d?[-/.]\d\d")
_TIME_SPAN = re.compile(r"(-?)(?:(\d{1,9})[.:])?([01]?\d|2[0-3]):([0-5]\d):([0-5]\d)(?:\.(\d+))?", re.ASCII)


class Moment(Shape):
    expected = "a date and time such as 2026-01-31T09:30:00Z"

    def read(self, value: Any) -> Any:
        if type(value) is not str:
            raise self.refuse(value, _no_unit(value))
        # `fromisoformat` would read ten digits of Unix time as a date and an hour.
        if value[4:5] == "-" and value[10:11] == "T":
            try:
                moment = datetime.fromisoformat(value)
            except ValueError:
                pass
            else:
                return _in_zone(moment, details.detail_of(value)) if details.current.get() else moment
        text = value.strip()
        with suppress(ValueError, OverflowError):
            if match := _DOTNET_DATE.fullmatch(text):
                moment = _EPOCH + timedelta(milliseconds=int(match[1]))
                offset = timedelta(hours=int(match[3] or 0), minutes=int(match[4] or 0))
                return moment.astimezone(timezone(-offset if match[2] == "-" else offset))
            if match := _YEAR_FIRST.fullmatch(text.upper()):
                return datetime.fromisoformat(f"{match[1]}-{match[2]:0>2}-{match[3]:0>2}{match[4] or ''}")
            if text[8:9] == "T":
                return datetime.fromisoformat(text)
        advice = "The day and the month may be either way round" if _YEAR_LAST.match(text) else _no_unit(text)
        raise self.refuse(value, advice)

    def write(self, value: Any) -> str:
        if not isinstance(value, datetime):
            raise self.wrong_type(value)
        zone = value.tzinfo
        if (offset := value.utcoffset()) and offset % _MINUTE:  # Other languages read no seconds in a zone.
            with suppress(OverflowError):
                value = value.astimezone(UTC)
        text = datetime.isoformat(value)
        if offset is None:
            return text
        if not offset:
            text = text.removesuffix("+00:00") + "Z"
        if zone is not UTC and isinstance(zone, ZoneInfo) and zone.key:
            details.attach(text, zone.key)
        return text


def _in_zone(moment: datetime, name: str | None) -> datetime:
    """The instant never changes. If the zone's rules have, the time on the clock does."""
    if name is None or moment.tzinfo is None or (zone := details.zone_named(name)) is None:
        return moment
    # This finds the fold, and keeps a time that the clocks skip as it was written.
    for fold in (0, 1):
        if (local := moment.replace(tzinfo=zone, fold=fold)).utcoffset() == moment.utcoffset():
            return local
    with suppress(OverflowError):
        return moment.astimezone(zone)
    return moment


class Day(Moment):
    expected = "a date such as 2026-01-31"

    def read(self, value: Any) -> date:
        moment: datetime = super().read(value)
        if moment.time() != time():
            raise self.refuse(value, "With a time of day, the date depends on the zone")
        return moment.date()

    def write(self, value: Any) -> str:
        if isinstance(value, date) and not isinstance(value, datetime):
            return date.isoformat(value)
        raise self.wrong_type(value)


class TimeOfDay(Shape):
    expected = "a time such as 09:30:00"

    def read(self, value: Any) -> time:
        if type(value) is str and ":" in value:
            text = value.strip().upper()
            with suppress(ValueError):
                return time.fromisoformat("0" + text if text[1:2] == ":" else text)
        raise self.refuse(value)

    def write(self, value: Any) -> str:
        if not isinstance(value, time):
            raise self.wrong_type(value)
        if value.tzinfo and value.utcoffset() is None:
            raise Mismatch("a named zone has no offset without a date. Use a datetime")
        return time.isoformat(value)


class Duration(Shape):
    expected = "a duration such as 1.02:30:00 or P1DT2H30M"

    def read(self, value: Any) -> timedelta:
        if type(value) is str:
            with suppress(msgspec.ValidationError, OverflowError, UnicodeError):
                if not (match := _TIME_SPAN.fullmatch(value.strip())):
                    return msgspec.convert(value.strip(), timedelta)
                sign, days, hours, minutes, seconds, fraction = match.groups("0")
                span = timedelta(
                    days=int(days),
                    hours=int(hours),
                    minutes=int(minutes),
                    seconds=int(seconds),
                    microseconds=int(fraction[:6].ljust(6, "0")),
                )
                return -span if sign else span
        raise self.refuse(value, _no_unit(value))

    def write(self, value: Any) -> str:
        if not isinstance(value, timedelta):
            raise self.wrong_type(value)
        span = abs(value)
        sign = "-" if value.days < 0 else ""
        days = f"{span.days}." if span.days else ""
        fraction = f".{span.microseconds:06}0" if span.microseconds else ""
        minutes, seconds = divmod(span.seconds, 60)
        return f"{sign}{days}{minutes // 60:02}:{minutes % 60:02}:{seconds:02}{fraction}"


def _no_unit(value: object) -> str:
    is_number = not isinstance(value, dict | list) and str(value).replace(".", "", 1).isdecimal()
    return "A bare number may count seconds, milliseconds or days" if is_number else ""

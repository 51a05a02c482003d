"""A pump whose kind of timer is any function."""

import asyncio
from datetime import timedelta

from servicebus.formats.timers import write_payload
from servicebus.messages.outgoing import Outgoing
from servicebus.timers.kinds import TimerKind
from servicebus.timers.pump import Pump

MESSAGE = Outgoing(id="m", type="Note", body="{}", source="here", created_at=0)
PAYLOAD = write_payload(MESSAGE)


class FunctionKind(TimerKind):
    def __init__(self, store, function, **settings):
        super().__init__(store, "queue")
        vars(self).update(settings)
        self._function = function

    def fire(self, message, claim):
        return self._function(claim.row)


def pump_of(store, function, clock, *, lease=timedelta(seconds=30), **settings):
    return Pump(FunctionKind(store, function, lease=lease, **settings), None, clock)


async def work_off(pump):
    await pump.poll()
    while pump.tasks:
        await asyncio.wait(pump.tasks)

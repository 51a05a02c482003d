"""The tally in the middle of a rolling deploy. Its new version handles one more event, and another twice."""

from dataclasses import dataclass

from tests.simulation.workloads.tally import Tally


@dataclass
class Audit:
    key: str


@dataclass
class Memo: ...


class Deploy(Tally):
    situations = frozenset({"event met old code", "retry met old code", "drop: timeout_cancelled"})

    def buses(self):
        (old, workers), desk = super().buses()
        new = self.bus("tally")
        process = self.process()
        process.starts_with(self.audited)
        new.include(process)
        for bus in (old, new):
            bus.handler(self.file)
        new.handler(self.mail)
        return [(old, workers // 2), (new, workers - workers // 2), desk]

    def traffic(self):
        yield from super().traffic()
        random = self.world.random
        for number in range(15):
            key = f"k{random.randrange(self.settings.keys)}"
            self.ledger.expect(key, f"Audit e{number}")
            for event in (Audit(key), Memo()):
                yield random.uniform(0, self.settings.traffic_seconds), None, f"e{number}", event

    def delivered(self, envelope, registry):
        if "Audit" not in registry.subscriptions():
            if envelope.type_name == "Audit":
                self.ledger.note("event met old code", envelope.message_id)
            elif "file" in envelope.headers.get("HandledBy", ""):
                self.ledger.note("retry met old code", envelope.message_id)

    async def audited(self, message: Audit, data, context):
        await self._end(self._begin(f"Audit {context.message_id}", data, context))

    async def file(self, message: Memo, context):
        await self._end(self.ledger.begin(None, f"file {context.message_id}", context.now, handler="file"))

    async def mail(self, message: Memo, context):
        await self._end(self.ledger.begin(None, f"mail {context.message_id}", context.now, handler="mail"))

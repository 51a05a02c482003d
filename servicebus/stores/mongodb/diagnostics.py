"""The doctor looks at a database as it is. Opening it for work would make the indexes."""

from contextlib import suppress
from typing import Any

from pymongo.errors import OperationFailure

from servicebus.ports.diagnostics import SAMPLE, Examination, Remark
from servicebus.ports.store import SagaKey
from servicebus.stores.mongodb.connection import is_sharded, is_standalone
from servicebus.stores.mongodb.connector import Connector
from servicebus.stores.mongodb.rows import Row, document_of


async def examine(connector: Connector) -> Examination:
    settings = connector.settings
    async with connector.database() as database:
        with settings.server.bounded(starting=True):
            hello = await database.command({"hello": 1})
            sagas = database[settings.sagas]
            ours = sagas.find({"data._saga": {"$exists": True}}, {"data._saga": 1, "escaped": 1})
            rows = await ours.limit(SAMPLE).to_list(None)
            indexes = await sagas.index_information()
            status = await _if_allowed(database, "serverStatus")
            config = await _if_allowed(database, "replSetGetConfig") if "setName" in hello else {}
    remarks = [Remark("ok", "MongoDB answers."), *_engine(status)]
    remarks += _writes(settings.write_concern.document, hello, config.get("config", {}))
    if is_standalone(hello):
        text = "It is a standalone server: it has no failover, and no transactions."
        remarks.append(Remark("note", text, "For either, run it as a replica set."))
    elif hello.get("arbiters"):
        text = "The replica set has an arbiter, so losing one data member can stop majority writes."
        remarks.append(Remark("warning", text, "Replace the arbiter with a member that holds data."))
    if not (used := any(name.startswith("servicebus_") for name in indexes)):
        advice = "Check the database's name, or start a worker, which makes the indexes."
        remarks.append(Remark("warning", f"No worker has used {sagas.full_name} yet.", advice))
    sample = [(*SagaKey(*map(str, row["_id"].values())), document_of(row)["_saga"]) for row in rows]
    return Examination(remarks, sagas=sample, used=used)


async def _if_allowed(database: Any, command: str) -> Row:
    with suppress(OperationFailure):
        answer: Row = await database.client.admin.command(command)
        return answer
    return {}


def _engine(status: Row) -> list[Remark]:
    if not status:
        advice = "Give it the clusterMonitor role, or check by hand that the server keeps a journal."
        return [Remark("note", "This user cannot see the server's storage settings.", advice)]
    if not status.get("storageEngine", {}).get("persistent", True):
        return [Remark("error", "The server keeps its data in memory only.", "Use the WiredTiger engine.")]
    if status.get("wiredTiger", {}).get("log", {}).get("maximum log file size") == 0:
        return [Remark("error", "The server keeps no journal.", "Start it without --nojournal.")]
    return []


def _writes(concern: Row, hello: Row, config: Row) -> list[Remark]:
    remarks = []
    default = "Leave write_concern out of MongoSagaStore, for a majority and the journal."
    majority = concern.get("w") == "majority"
    if not concern.get("j", majority):
        remarks.append(Remark("error", "Saves do not wait for the journal, so a crash loses some.", default))
    if not majority and (len(hello.get("hosts", ())) > 1 or is_sharded(hello)):
        text = f"Saves wait for w={concern.get('w', 1)}, so a failover can roll some back."
        remarks.append(Remark("warning", text, default))
    if config.get("writeConcernMajorityJournalDefault") is False:
        text = "The replica set confirms a majority before it has reached their journals."
        remarks.append(Remark("warning", text, "Set writeConcernMajorityJournalDefault to true."))
    return remarks or [Remark("ok", f"Saves wait for {'a majority and ' * majority}the journal.")]

"""Copying all that a server holds to text and back, with its own driver and none of our code.

A transport's delays count on the real clock, which may be behind the one that recorded them. So `end_delays`
stands in for the passing of time.
"""

import base64
import json
import sqlite3
import subprocess
from contextlib import closing
from urllib.parse import quote, urlsplit

import amqp
import psycopg
import redis
from bson import json_util
from pymongo import MongoClient

from tests.servers.postgres import postgres_programs
from tests.servers.rabbitmq_clients import plain_channel

_END_DELAYS = "UPDATE servicebus_messages SET due_at = 1 WHERE due_at > 0"


class Sqlite:
    suffix = "sqlite.sql"

    def __init__(self, url):
        self.url, self._path = url, url.removeprefix("sqlite:///")

    def dump(self):
        with closing(sqlite3.connect(self._path)) as db:
            return "\n".join(["PRAGMA journal_mode = WAL;", *db.iterdump()])

    def load(self, text):
        with closing(sqlite3.connect(self._path)) as db:
            db.executescript(text)

    def end_delays(self):
        self.load(_END_DELAYS)


class Postgres:
    suffix = "postgresql.sql"

    def __init__(self, url):
        self.url = url

    def dump(self):
        command = [postgres_programs() / "pg_dump", "--no-owner", "--inserts", self.url]
        lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
        return "\n".join(line for line in lines if line and not line.startswith(("\\", "--")))

    def load(self, text):
        with psycopg.connect(self.url) as connection:
            connection.execute(text)

    def end_delays(self):
        self.load(_END_DELAYS)


class Mongo:
    suffix = "mongodb.json"

    def __init__(self, url):
        self.url = url

    def dump(self):
        with MongoClient(self.url) as client:
            db = client.get_default_database()
            held = {
                name: {"indexes": list(db[name].list_indexes()), "rows": list(db[name].find())}
                for name in sorted(db.list_collection_names())
            }
        return json_util.dumps(held, json_options=json_util.CANONICAL_JSON_OPTIONS, indent=1)

    def load(self, text):
        with MongoClient(self.url) as client:
            db = client.get_default_database()
            for name, held in json_util.loads(text).items():
                db.command("createIndexes", name, indexes=held["indexes"])
                if held["rows"]:
                    db[name].insert_many(held["rows"])


class Redis:
    suffix = "redis.json"

    def __init__(self, url):
        self.url = url

    def dump(self):
        """As the commands that make it, with each byte as one character."""
        commands = []
        with redis.Redis.from_url(self.url) as client:
            for key in sorted(client.keys()):
                match client.type(key):
                    case b"string":
                        commands.append([b"SET", key, client.get(key)])
                    case b"set":
                        commands += [[b"SADD", key, member] for member in sorted(client.smembers(key))]
                    case b"hash":
                        commands += [[b"HSET", key, *field] for field in client.hgetall(key).items()]
                    case _:
                        scored = client.zrange(key, 0, -1, withscores=True)
                        commands += [[b"ZADD", key, repr(score).encode(), member] for member, score in scored]
        return json.dumps([[part.decode("latin-1") for part in command] for command in commands], indent=1)

    def load(self, text):
        with redis.Redis.from_url(self.url) as client:
            for name, *parts in json.loads(text):
                client.execute_command(name, *(part.encode("latin-1") for part in parts))

    def end_delays(self):
        with redis.Redis.from_url(self.url) as client:
            for key in client.keys("servicebus:delayed:*"):
                client.zadd(key, dict.fromkeys(client.zrange(key, 0, -1), 1))


class RabbitMq:
    suffix = "rabbitmq.json"

    def __init__(self, url, server):
        self.url, self._server = url, server
        self._definitions = f"definitions/{quote(urlsplit(url).path[1:], safe='')}"

    def dump(self):
        definitions = self._server.api("GET", self._definitions)
        held = {kind: definitions[kind] for kind in ("exchanges", "queues", "bindings")}
        messages = []
        with plain_channel(self.url) as channel:
            for queue in held["queues"]:
                while (message := channel.basic_get(queue["name"])) is not None:
                    messages.append(
                        [queue["name"], message.properties, base64.b64encode(message.body).decode()]
                    )
        # A message that has been through a delay queue has times among its headers.
        return json_util.dumps({"definitions": held, "messages": messages}, indent=1)

    def load(self, text):
        held = json_util.loads(text)
        self._server.api("POST", self._definitions, held["definitions"])
        with plain_channel(self.url) as channel:
            for queue, properties, body in held["messages"]:
                message = amqp.Message(base64.b64decode(body), **properties)
                channel.basic_publish(message, routing_key=queue)

    def end_delays(self):
        """A queue's time to live begins anew when its messages are loaded."""

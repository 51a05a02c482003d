"""This store needs MongoDB 5 or later: a standalone server, a replica set or a sharded cluster."""

from servicebus.stores.mongodb.sagas import MongoSagaStore

__all__ = ["MongoSagaStore"]

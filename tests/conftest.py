pytest_plugins = [
    "tests.servers.mongodb",
    "tests.servers.pgbouncer",
    "tests.servers.postgres",
    "tests.servers.rabbitmq",
    "tests.servers.redis",
    "tests.skips",
    "tests.tiers",
]

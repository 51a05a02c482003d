"""This package reaches RabbitMQ through kombu, with ServiceConnect's topology and wire format.

A connection has two links, each an AMQP connection with an I/O thread of its own. One publishes; the other
consumes, because a broker that is short of memory stops reading from publishers, acknowledgements included.
"""

from servicebus.transports.rabbitmq.transport import RabbitMqTransport

__all__ = ["RabbitMqTransport"]

"""This module drives one open AMQP connection, which belongs to one I/O thread.

py-amqp speaks the protocol, but makes several system calls for each frame. `AmqpConnection` takes over its
socket, so that reads and writes are gathered, every wait has a deadline, and messages bypass its property
parser, where one bad header would end the connection.
"""

import contextlib
import math
import select
import socket
import ssl
import struct
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from typing import Any

import amqp
from amqp import spec
from amqp.exceptions import ChannelError, RecoverableConnectionError, UnexpectedFrame, error_for_code
from amqp.method_framing import frame_writer

_METHOD, _HEADER, _BODY = 1, 2, 3
_FRAME_START = struct.Struct(">BHI")
_FRAME_END = b"\xce"
_FRAME_OVERHEAD = 8
_SIGNATURE = struct.Struct(">HH")
_BODY_SIZE = struct.Struct(">4xQ")
_ACK = struct.Struct(">BHIHHQ?c")
_WITH_CONTENT = (spec.Basic.Deliver, spec.Basic.Return, spec.Basic.GetOk)
_NOT_READY = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_CHUNK = 256 * 1024


def _ignore(*_: object) -> None:
    pass


class Channel(amqp.Channel):  # type: ignore[misc]
    """This channel stays closed after an error. py-amqp's own would reopen, and count its tags from 1 again.

    The callbacks run in the middle of reading, so they must not wait for the broker.
    """

    def __init__(self, broker: "AmqpConnection") -> None:
        self.broker = broker
        self.error: Exception | None = None
        self.on_message: Callable[[bytes, bytes, bytes], None] = _ignore
        """It is given the method frame, the content header and the body of a delivery or a return."""
        self.on_cancelled: Callable[[], None] = _ignore
        self.on_closed: Callable[[Exception], None] = _ignore
        super().__init__(broker.connection)
        self.open()

    def write_message(self, method: bytes, header: bytes, body: bytes) -> None:
        start, number, most = _FRAME_START.pack, self.channel_id, self.broker.frame_size
        frames = [start(_METHOD, number, len(method)), method, _FRAME_END]
        frames += (start(_HEADER, number, len(header)), header, _FRAME_END)
        for at in range(0, len(body), most):
            piece = body[at : at + most]
            frames += (start(_BODY, number, len(piece)), piece, _FRAME_END)
        self.broker.write(b"".join(frames))

    def write_ack(self, tag: int, *, and_earlier: bool) -> None:
        size = _ACK.size - _FRAME_OVERHEAD
        frame = _ACK.pack(_METHOD, self.channel_id, size, *spec.Basic.Ack, tag, and_earlier, _FRAME_END)
        self.broker.write(frame)

    def peek(self, queue: str, *, within: float, dead_letters: bool) -> bool:
        """Take the oldest message, if any, and put it back. Unanswered, it gives up the channel alone."""
        taken: list[int] = []
        answers: list[object] = []

        def put_back(method: bytes, _header: bytes, _body: bytes) -> None:
            at = 4 if _SIGNATURE.unpack_from(method) == spec.Basic.GetOk else 5 + method[4]
            taken.append(int.from_bytes(method[at : at + 8]))
            if self.error is None:
                # Returned in any other way, it would arrive in a later queue as redelivered.
                self.send_method(spec.Basic.Nack, "Lbb", (taken[-1], False, True))

        self.on_message = put_back
        self._callbacks[spec.Basic.GetEmpty] = self._callbacks[spec.Basic.CancelOk] = answers.append
        self.send_method(spec.Basic.Get, "Bsb", (0, queue, False))
        answered = self._wait_or_give_up(lambda: taken or answers, within)
        if not answered or taken or not dead_letters:
            return answered
        # If the get itself expired a message, RabbitMQ forwards it only when a consumer or a message comes.
        answers.clear()
        self._callbacks[spec.Basic.ConsumeOk] = self._stop_consuming
        self.send_method(spec.Basic.Qos, "lBb", (0, 1, False))
        self.send_method(spec.Basic.Consume, "BssbbbbF", (0, queue, "", False, False, False, False, None))
        return self._wait_or_give_up(lambda: answers, within)

    def _stop_consuming(self, tag: str) -> None:
        """RabbitMQ 3 ends the connection if a cancel comes before it has confirmed the consumer."""
        if self.error is None:
            self.send_method(spec.Basic.Cancel, "sb", (tag, False))

    def _wait_or_give_up(self, answered: Callable[[], object], within: float) -> bool:
        self.broker.wait_until(lambda: answered() or self.error, at_most=within)
        if self.error is not None:
            raise self.error
        if not answered():
            self.send_method(spec.Channel.Close, "BsBB", (0, "", 0, 0))
            self.error = TimeoutError("it did not answer")
        return self.error is None

    def send_method(self, *arguments: Any, **options: Any) -> Any:
        if self.error is not None:
            raise self.error
        return super().send_method(*arguments, **options)

    def wait(self, *arguments: Any, **options: Any) -> Any:
        self.broker.expect_reply()
        try:
            return super().wait(*arguments, **options)
        except RecoverableConnectionError:
            if isinstance(self.error, ChannelError):
                raise self.error from None
            raise

    def collect(self) -> None:
        super().collect()
        self.error = self.error or self.broker.error or RecoverableConnectionError("the broker closed it")
        notify, self.on_closed = self.on_closed, _ignore
        notify(self.error)

    def _on_close(self, code: int, text: str, class_id: int, method_id: int) -> None:
        self.send_method(spec.Channel.CloseOk)
        if not self.is_closing:
            self.error = error_for_code(code, text, (class_id, method_id), ChannelError)
            self.collect()

    def _on_basic_cancel(self, _consumer_tag: str) -> None:
        self.on_cancelled()


class AmqpConnection:
    def __init__(self, connection: Any, *, reply_timeout: float, before_waiting: Callable[[], None]) -> None:
        self.connection = connection
        self.frame_size: int = connection.frame_max - _FRAME_OVERHEAD
        self.error: Exception | None = None
        self.blocked = False
        """The broker stops reading while it has a memory or disk alarm."""
        self._reply_timeout = reply_timeout
        self._before_waiting = before_waiting
        self._socket: socket.socket = connection.sock
        self._socket.setblocking(False)
        self._inbound = b""
        self._outbound = bytearray()
        self._partial: dict[int, _PartialMessage] = {}
        self._spare: Channel | None = None
        self._deadline = self._last_read = self._last_write = monotonic()
        connection.frame_writer = frame_writer(connection, self)
        connection.drain_events = self._await_reply
        connection.on_blocked = lambda _reason: setattr(self, "blocked", True)
        connection.on_unblocked = lambda: setattr(self, "blocked", False)

    @property
    def spare(self) -> Channel:
        """Requests that may be refused use this channel, since a refusal closes the channel."""
        if self._spare is None or not self._spare.is_open:
            self._spare = Channel(self)
        return self._spare

    @property
    def major_version(self) -> int:
        major = str(self.connection.server_properties.get("version")).partition(".")[0]
        return int(major) if major.isdecimal() else 0

    def write(self, data: bytes) -> None:
        self._outbound += data

    def expect_reply(self) -> None:
        self._deadline = monotonic() + self._reply_timeout

    def wait_until(self, condition: Callable[[], object], *, at_most: float) -> None:
        deadline = monotonic() + at_most
        while not condition() and monotonic() < deadline:
            self.poll(until=deadline)

    def poll(self, *, until: float = math.inf, waker: socket.socket | None = None) -> None:
        """Write what is gathered, wait for the broker or the waker, and dispatch what has come."""
        until = min(until, self._keep_alive())
        self._flush()
        self._before_waiting()
        poller = select.poll()
        poller.register(self._socket, select.POLLIN | (select.POLLOUT if self._outbound else 0))
        if waker is not None:
            poller.register(waker, select.POLLIN)
        timeout = None if until == math.inf else max(0.0, until - monotonic()) * 1000
        heard = False
        for descriptor, events in poller.poll(timeout):
            if waker is not None and descriptor == waker.fileno():
                waker.recv(4096)
            elif events != select.POLLOUT:
                heard = True
        if heard:
            self._read()
        elif 0 < 2 * self.connection.heartbeat <= monotonic() - self._last_read:
            raise TimeoutError("its heartbeats stopped")

    def close(self) -> None:
        """Say goodbye, if the broker is listening."""
        if not self.blocked:
            self.expect_reply()
            self.connection.close()

    def abandon(self, error: Exception) -> None:
        self.error = error
        with contextlib.suppress(OSError):
            self._flush()
        self.connection.collect()

    def _await_reply(self, timeout: None = None) -> None:
        if monotonic() >= self._deadline:
            raise TimeoutError(f"it did not answer within {self._reply_timeout:g} s")
        self.poll(until=self._deadline)

    def _keep_alive(self) -> float:
        """Send a heartbeat if one is due, and say when to look again."""
        heartbeat: float = self.connection.heartbeat
        interval = heartbeat / 2
        if not interval:
            return math.inf
        now = monotonic()
        if now - self._last_write >= interval:
            self.connection.send_heartbeat()
            self._last_write = now
        return min(self._last_write + interval, self._last_read + 2 * heartbeat)

    def _flush(self) -> None:
        try:
            while self._outbound:
                del self._outbound[: self._socket.send(self._outbound[:_CHUNK])]
                self._last_write = monotonic()
        except _NOT_READY:
            pass

    def _read(self) -> None:
        try:
            # More than a TLS record, so nothing stays behind in a buffer that the poller cannot see.
            received = self._socket.recv(_CHUNK)
        except _NOT_READY:
            return
        if not received:
            raise ConnectionResetError("it closed the socket")
        self._last_read = monotonic()
        data, at = self._inbound + received, 0
        while len(data) - at >= _FRAME_OVERHEAD:
            kind, number, size = _FRAME_START.unpack_from(data, at)
            end = at + size + _FRAME_OVERHEAD
            if end > len(data):
                break
            if data[end - 1] != _FRAME_END[0]:
                raise UnexpectedFrame("it sent a malformed frame")
            self._dispatch(kind, number, data[at + _FRAME_START.size : end - 1])
            at = end
        self._inbound = data[at:]

    def _dispatch(self, kind: int, number: int, payload: bytes) -> None:
        if kind == _METHOD:
            signature = _SIGNATURE.unpack_from(payload)
            if signature in _WITH_CONTENT:
                self._partial[number] = _PartialMessage(payload, [])
            else:
                self.connection.on_inbound_method(number, signature, payload, None)
        elif kind in (_HEADER, _BODY):
            message = self._partial[number]
            if kind == _HEADER:
                message.header, message.missing = payload, _BODY_SIZE.unpack_from(payload)[0]
            else:
                message.pieces.append(payload)
                message.missing -= len(payload)
            if not message.missing:
                del self._partial[number]
                body = b"".join(message.pieces)
                self.connection.channels[number].on_message(message.method, message.header, body)


@dataclass(slots=True)
class _PartialMessage:
    method: bytes
    pieces: list[bytes]
    header: bytes = b""
    missing: int = 0

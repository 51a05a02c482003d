"""All use of OpenTelemetry's API."""

import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias

from opentelemetry import metrics, trace
from opentelemetry.context import Context
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from servicebus.drivers.urls import redact
from servicebus.messages.envelope import Envelope
from servicebus.telemetry.metrics import ERROR, Metric
from servicebus.telemetry.tally import Labels, plain

Attributes: TypeAlias = Mapping[str, str | int]

_SCOPE = "servicebus"
_W3C = TraceContextTextMapPropagator()
_HEADERS = ("traceparent", "tracestate")
# What W3C asks everyone to pass on. More would be saved with each of a saga's effects.
_LONGEST_HEADER = 512
_LONGEST_TRACEBACK = 8192


def headers_of(span: Span | None = None) -> dict[str, str]:
    """For this span, or else the current one. Empty outside a trace."""
    headers: dict[str, str] = {}
    _W3C.inject(headers, None if span is None else trace.set_span_in_context(span))
    return {name: value for name, value in headers.items() if len(value) <= _LONGEST_HEADER}


class Tracer:
    def __init__(self, provider: trace.TracerProvider) -> None:
        self._tracer = provider.get_tracer(_SCOPE)

    @classmethod
    def if_configured(cls) -> "Tracer | None":
        provider = trace.get_tracer_provider()
        return (
            None
            if isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider)
            else cls(provider)
        )

    def current(self) -> Span:
        return trace.get_current_span()

    def start(self, name: str, attributes: Mapping[str, Any], parent: Span | None) -> Span:
        context = None if parent is None else trace.set_span_in_context(parent)
        return self._tracer.start_span(plain(name), context, attributes=_plain(attributes))

    def note(self, event: str, attributes: Mapping[str, Any]) -> None:
        self.current().add_event(event, _plain(attributes))

    def start_processing(self, name: str, attributes: Mapping[str, Any], envelope: Envelope) -> Span:
        return self._continue(name, SpanKind.CONSUMER, attributes, envelope)

    def start_sending(
        self, name: str, attributes: Mapping[str, Any], envelope: Envelope
    ) -> tuple[Span, Envelope]:
        """Its parent is in the headers, since whoever sends a saved effect may not be who made it."""
        span = self._continue(name, SpanKind.PRODUCER, attributes, envelope)
        return span, _naming(span, envelope)

    def pass_on(self, envelope: Envelope) -> Envelope:
        """The message as a child of the current span."""
        return _naming(self.current(), envelope)

    def keep_in_trace(self, envelope: Envelope) -> Envelope:
        """A copy for a retry. One that came with no trace joins the one that its first attempt began."""
        traced = trace.get_current_span(_context_of(envelope)).get_span_context().is_valid
        return envelope if traced else self.pass_on(envelope)

    @contextmanager
    def inside(self, span: Span) -> Iterator[None]:
        """Make it the current span, and end it with the block."""
        with trace.use_span(span, end_on_exit=True, record_exception=False, set_status_on_exception=False):
            try:
                yield
            except BaseException as error:
                self.fail(span, error)
                raise

    def fail(self, span: Span, error: BaseException) -> None:
        if not span.is_recording():
            return
        # Not `record_exception`, which would export the passwords that our logs hide.
        kind = type(error).__name__
        reason = plain(redact("".join(traceback.format_exception_only(error))).strip(), 1024)
        stack = redact("".join(traceback.format_exception(error)))[-_LONGEST_TRACEBACK:]
        span.set_attribute(ERROR, kind)
        span.set_status(StatusCode.ERROR, reason)
        span.add_event(
            "exception",
            {
                "exception.type": kind,
                "exception.message": reason.partition(": ")[2],
                "exception.stacktrace": stack.encode(errors="replace").decode(),
            },
        )

    def _continue(self, name: str, kind: SpanKind, attributes: Mapping[str, Any], envelope: Envelope) -> Span:
        return self._tracer.start_span(plain(name), _context_of(envelope), kind, _plain(attributes))


class Meter:
    def __init__(self, provider: metrics.MeterProvider, common: Attributes, server: Attributes) -> None:
        self._meter = provider.get_meter(_SCOPE)
        self._common = common
        self._messaging = {**common, **server}
        self._instruments: dict[Metric, Callable[[float, Attributes], None]] = {}

    @classmethod
    def if_configured(cls, common: Attributes, server: Attributes) -> "Meter | None":
        provider = metrics.get_meter_provider()
        # The API's stand-in for a provider has no public name, so go by where it comes from.
        stand_in = type(provider).__module__.startswith("opentelemetry.metrics.")
        return None if stand_in else cls(provider, common, server)

    def record(self, metric: Metric, labels: Labels, value: float) -> None:
        attributes = dict(self._messaging if metric.name.startswith("messaging.") else self._common)
        attributes.update((name, label) for name, label in zip(metric.labels, labels, strict=True) if label)
        self._instrument(metric)(value, attributes)
        if metric.counter is not None:
            self._instrument(metric.counter)(1, attributes)

    def _instrument(self, metric: Metric) -> Callable[[float, Attributes], None]:
        if metric not in self._instruments:
            meter, described = self._meter, (metric.name, metric.unit, metric.description)
            if metric.kind == "counter":
                self._instruments[metric] = meter.create_counter(*described).add
            elif metric.kind == "gauge":
                self._instruments[metric] = meter.create_gauge(*described).set
            else:
                self._instruments[metric] = meter.create_histogram(
                    *described, explicit_bucket_boundaries_advisory=metric.buckets
                ).record
        return self._instruments[metric]


def _context_of(envelope: Envelope) -> Context:
    carrier = {key: text for key in _HEADERS if (text := envelope.text(key)) and len(text) <= _LONGEST_HEADER}
    # From an empty context: a message without a trace starts one, and does not join the worker's.
    return _W3C.extract(carrier, Context())


def _naming(span: Span, envelope: Envelope) -> Envelope:
    headers = headers_of(span)
    return envelope.with_headers(headers, without=_HEADERS) if headers else envelope


def _plain(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {k: plain(v, 512) if isinstance(v, str) else v for k, v in attributes.items() if v is not None}

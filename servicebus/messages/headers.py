"""The names of the headers on the wire."""

from typing import Final

# ServiceConnect's own.
TYPE_NAME: Final = "TypeName"
FULL_TYPE_NAME: Final = "FullTypeName"
MESSAGE_ID: Final = "MessageId"
OPERATION: Final = "MessageType"  # "Send" or "Publish"
SOURCE: Final = "SourceAddress"
DESTINATION: Final = "DestinationAddress"
TIME_SENT: Final = "TimeSent"
CONSUMER_TYPE: Final = "ConsumerType"
LANGUAGE: Final = "Language"
REQUEST_ID: Final = "RequestMessageId"
RESPONSE_ID: Final = "ResponseMessageId"
RETRY_COUNT: Final = "RetryCount"
EXCEPTION: Final = "Exception"
TERMINAL_FAILURE: Final = "TerminalFailure"
ROUTING_SLIP: Final = "RoutingSlip"
TIME_PROCESSED: Final = "TimeProcessed"
SUCCESS: Final = "Success"
STREAM_ID: Final = "StreamId"
SEQUENCE: Final = "SequenceNumber"
STREAM_START: Final = "IsStartOfStream"
STREAM_END: Final = "IsEndOfStream"
STREAM_FAULT: Final = "StreamFault"

# On a copy of a publish: the type whose subscribers it is for, where the other headers do not say.
PUBLISHED_AS: Final = "PublishedAs"
# On a delayed message.
TIME_DUE: Final = "TimeDue"
# What the body leaves out: zones and unset fields. It names its body, so it may be carried onto any message.
DETAILS: Final = "BodyDetails"
# On a reply that a scatter keeps: those of the body that middleware made of it.
CHANGED_DETAILS: Final = "ChangedBodyDetails"
# The `TypeName` of the reply that tells a waiting caller of a final failure.
FAULT_TYPE: Final = "ServiceBus.Fault"

# On a timeout: the saga instance that asked for it.
SAGA_TIMEOUT: Final = "SagaTimeout"
# On a recurring timeout and its ticks: the `Recurrence`, and the time that the tick is for.
RECURRENCE: Final = "SagaRecurrence"
TICK_TIME: Final = "TickTime"
# On a tick: the id of the recurring timeout.
TICK_OF: Final = "SagaTickOf"
# On the row of a recurring timeout: how often it was claimed for earlier ticks.
TICK_CLAIMS: Final = "SagaTickClaims"
# On a link that another saga holds: the data type of the saga that wanted it.
SAGA_LINK: Final = "SagaLink"
# On a message whose saga wants to hear if it is parked: a `Stamp`.
ON_FAILURE: Final = "SagaOnFailure"
# On a parked message: the address of the saga that was told.
TOLD: Final = "SagaTold"
# On the message that returns the answers of an abandoned scatter: the page that holds them.
PAGE: Final = "ScatterPage"
# On one of those answers: the id under which it first came.
RETURNED: Final = "ReturnedAnswer"

# For sagas that `define_saga` made.
CORRELATION_KEY: Final = "CorrelationKey"
IDEMPOTENCY_KEY: Final = "IdempotencyKey"
CONCURRENCY_KEY: Final = "ConcurrencyKey"
SAGA_PARENT: Final = "SagaParent"
# The name of the only saga of its endpoint that the message is for.
FOR_SAGA: Final = "ForSaga"
FORWARDED_BY: Final = "SagaForwardedBy"  # the endpoints that it came to after its saga had left them
# The sender's `RetryPolicy`, as JSON. It stands over the handler's.
RETRY_POLICY: Final = "RetryPolicy"

# What has happened to the message so far. It travels with the message, so all workers share the counts.
CONFLICT_COUNT: Final = "ConflictCount"
WAITED_FOR_SAGA: Final = "WaitedForSagaMs"
WAITED_FOR_HANDLER: Final = "WaitedForHandlerMs"
INTERRUPTION_COUNT: Final = "InterruptionCount"
INTERRUPTED_BY_OUTAGES: Final = "InterruptedByOutages"  # These are not in the count above.
FAILED_IN_OUTAGE: Final = "FailedInOutage"  # It failed while its limit was tripped.
NOTED: Final = "DeliveryNoted"  # A store has a note on it, which its end must bring up to date.
HANDLED_BY: Final = "HandledBy"
UNDELIVERED: Final = "Undelivered"  # an outgoing message that the broker refused, back with its sender

# On a copy in the poison queue.
FAILED_QUEUE: Final = "FailedQueue"
FAILED_HANDLER: Final = "FailedHandler"
FAILED_SAGA_KEY: Final = "FailedSagaKey"
EXCEPTION_TYPE: Final = "ExceptionType"
TIME_FAILED: Final = "TimeFailed"
ATTEMPTS: Final = "FailedAttempts"
DROPPED_HEADERS: Final = "DroppedHeaders"
# On a message that was sent back from there: the names that its entries had.
PARKED_AS: Final = "ParkedAs"

# Set by a transport that could not parse the message's properties. The value is the reason.
UNREADABLE: Final = "UnreadableProperties"

COUNTS: Final = frozenset(
    {
        *(RETRY_COUNT, CONFLICT_COUNT, WAITED_FOR_SAGA, WAITED_FOR_HANDLER),
        *(INTERRUPTION_COUNT, INTERRUPTED_BY_OUTAGES, FAILED_IN_OUTAGE),
    }
)
FAILURE: Final = frozenset(
    {
        *(EXCEPTION, EXCEPTION_TYPE, TERMINAL_FAILURE, TIME_FAILED, ATTEMPTS, DROPPED_HEADERS),
        *(FAILED_QUEUE, FAILED_HANDLER, FAILED_SAGA_KEY),
    }
)
RESERVED: Final = frozenset(
    {
        *(TYPE_NAME, FULL_TYPE_NAME, MESSAGE_ID, OPERATION, SOURCE, DESTINATION, TIME_SENT),
        *(SAGA_TIMEOUT, SAGA_LINK, HANDLED_BY, UNDELIVERED, UNREADABLE, PUBLISHED_AS, TIME_DUE, NOTED),
        *(SAGA_PARENT, FOR_SAGA, RETRY_POLICY, ON_FAILURE, TOLD, PAGE, RETURNED, FORWARDED_BY),
        *(RECURRENCE, TICK_OF, TICK_CLAIMS, PARKED_AS),
        *COUNTS,
        *FAILURE,
    }
)

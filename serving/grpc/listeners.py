"""The gRPC ports, who may call them, and how a handler's refusal reaches the caller."""

from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from grpc.aio import ServicerContext

from hybridlm.engine import EngineStopped
from serving.grpc.messages import parse
from serving.server.dispatcher import Dispatcher
from serving.server.metrics import RequestMetrics
from serving.server.refusal import ENGINE_DIED, Refusal, invalid
from serving.server.request_log import log_refusal
from serving.server.settings import Settings

type Gate = Callable[[ServicerContext], bool]
"""Whether the caller may use the engine."""

_OPEN_TO_ALL = ("/grpc.health.", "/grpc.reflection.")  # Kubernetes probes can send no key
_QUEUED = ("/Generate", "/GenerateGroup", "/Score", "/Decide")


def key_gate(settings: Settings) -> Gate:
    def has_key(context: ServicerContext) -> bool:
        metadata = context.invocation_metadata() or ()
        return settings.admits(str(value) for name, value in metadata if name == "authorization")

    return has_key


def new_server(settings: Settings, gate: Gate, dispatcher: Dispatcher, metrics: RequestMetrics) -> grpc.aio.Server:
    options = {
        "grpc.max_receive_message_length": settings.max_message_bytes,
        "grpc.so_reuseport": 0,  # or a second server on the port would silently take half of the connections
        # Finds a peer that vanished without closing its connection.
        "grpc.keepalive_time_ms": 20_000,
        "grpc.keepalive_timeout_ms": 20_000,
        # Lets clients do the same. By default gRPC drops one that pings more often than every five minutes.
        "grpc.keepalive_permit_without_calls": 1,
        "grpc.http2.min_ping_interval_without_data_ms": 1000,
        # A burst waits for the event loop to take it up, and gets our answer. By default gRPC cancels some past 1,000,
        # and all that have waited for 30 s, with no cause and unknown to us.
        "grpc.server.max_pending_requests": 1 << 14,
        "grpc.server.max_pending_requests_hard_limit": 1 << 15,
        "grpc.server_max_unrequested_time_in_server": 24 * 3600,
    }
    return grpc.aio.server(interceptors=[_Guard(gate, dispatcher, metrics)], options=list(options.items()))


def listen(server: grpc.aio.Server, settings: Settings) -> int:
    """Returns the port."""
    address = settings.address(settings.port)
    if settings.ssl_keyfile is None or settings.ssl_certfile is None:
        return server.add_insecure_port(address)
    pair = settings.ssl_keyfile.read_bytes(), settings.ssl_certfile.read_bytes()
    return server.add_secure_port(address, grpc.ssl_server_credentials([pair]))


class _Guard(grpc.aio.ServerInterceptor):
    """Wraps each handler of the two services. The key and the queue are checked before a message is read."""

    def __init__(self, gate: Gate, dispatcher: Dispatcher, metrics: RequestMetrics) -> None:
        self._gate = gate
        self._dispatcher = dispatcher
        self._metrics = metrics

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        handler = await continuation(details)
        if handler is None or details.method.startswith(_OPEN_TO_ALL):
            return handler

        async def guarded(_: object, context: ServicerContext) -> Any:
            try:
                return await self._handle(handler, details.method, context)
            except Refusal as refusal:
                code, cause = refusal.code, refusal.details
                # The frames hold the message, in a cycle that the collector may not reach for a long time.
                refusal.__traceback__ = refusal.__context__ = None
            self._metrics.count_refusal(code.name)
            log_refusal({"route": details.method}, code.name)
            return await context.abort(code, cause)

        # As a stream of one, the message is read only when we ask for it.
        wrap = grpc.stream_stream_rpc_method_handler if handler.unary_stream else grpc.stream_unary_rpc_method_handler
        return wrap(guarded, response_serializer=handler.response_serializer)

    async def _handle(self, handler: Any, method: str, context: ServicerContext) -> Any:
        if not self._gate(context):
            raise Refusal(grpc.StatusCode.UNAUTHENTICATED, "Send the API key as `authorization: Bearer KEY`.")
        if method.endswith(_QUEUED):
            self._dispatcher.check_room()
        if not isinstance(raw := await context.read(), bytes):
            raise invalid("The call has no message.")
        request = await parse(raw, handler.request_deserializer)
        del raw
        try:
            return await (handler.unary_stream or handler.unary_unary)(request, context)
        except NotImplementedError:
            raise Refusal(grpc.StatusCode.UNIMPLEMENTED, f"{method} is not supported.") from None
        except EngineStopped:
            raise Refusal(grpc.StatusCode.INTERNAL, ENGINE_DIED) from None

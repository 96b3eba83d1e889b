"""The server from start to exit: listen, warm up, serve, drain, save."""

import asyncio
import gc
import logging
import signal
import time
from functools import partial
from importlib.util import find_spec
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from prometheus_client import start_http_server

from hybridlm.engine import EngineParts, Options, holds_a_save, start
from serving.grpc.dispatcher import Dispatcher
from serving.grpc.engine_service import EngineService
from serving.grpc.errors import Refusal
from serving.grpc.gateway import Gateway
from serving.grpc.listeners import key_gate, listen, new_server
from serving.grpc.metrics import EngineMetrics, RequestMetrics
from serving.grpc.settings import Settings
from serving.proto.hybridlm_pb2_grpc import add_EngineServicer_to_server

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_LAST_WORDS_SECONDS = 1.0  # for the statuses of the last calls to reach their clients


class Server:
    def __init__(self, options: Options, settings: Settings) -> None:
        self._options = options
        self._settings = settings
        self._metrics = RequestMetrics(settings.served_model_name)
        self._dispatcher = Dispatcher(partial(_start_engine, options, settings), settings, self._metrics)
        self._engine = self._dispatcher.engine
        self._gateway = Gateway(settings)
        self._health = health.aio.HealthServicer()
        self._service_names = ["", "hybridlm.v1.Engine"]
        self._listeners: list[grpc.aio.Server] = []
        self._healthy: bool | None = None
        self._signals = 0

    async def run(self) -> int:
        """Returns the exit status. The engine's thread may still be inside a compilation or a stalled step."""
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._count_signal)
        await self._listen()
        self._engine.start()
        serving = asyncio.create_task(self._serve())
        while not (self._signals or serving.done() or self._engine.failure):
            await self._publish_health()
            await asyncio.sleep(_POLL_SECONDS)
        failure = serving.exception() if serving.done() else None
        serving.cancel()
        if failure is not None:
            logger.error("%s", failure)

        await self._drain()
        if self._engine.failure:
            return _report_death(self._engine.failure, started=self._engine.ready)
        return int(not await self._save_cache() or failure is not None)

    def _count_signal(self) -> None:
        self._signals += 1

    async def _listen(self) -> None:
        settings = self._settings
        server = new_server(settings, key_gate(settings.api_key), self._dispatcher, self._metrics)
        add_EngineServicer_to_server(EngineService(self._dispatcher, settings.served_model_name, self._options), server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        port = listen(server, settings)
        self._listeners.append(server)
        if settings.http_port is not None:
            self._listeners.append(new_server(settings, self._gateway.admits, self._dispatcher, self._metrics))
            self._gateway.engine_port = self._listeners[-1].add_insecure_port("127.0.0.1:0")
        self._add_vllm_service()
        names = [*self._service_names[1:], health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, server)
        await self._publish_health()
        for listener in self._listeners:
            await listener.start()

        if settings.metrics_port is not None:
            self._metrics.registry.register(EngineMetrics(settings.served_model_name, self._engine.recent_stats))
            metrics_server, _ = start_http_server(settings.metrics_port, settings.host, self._metrics.registry)
            logger.info("Metrics are at http://%s/metrics", settings.address(metrics_server.server_port))
        logger.info("gRPC listens on %s. Loading %s.", settings.address(port), self._options.model)

    def _add_vllm_service(self) -> None:
        if not find_spec("smg_grpc_proto"):
            logger.info("vLLM's engine protocol is off. For it, install 'hybridlm[gateway]'.")
            return
        from smg_grpc_proto.generated.vllm_engine_pb2_grpc import add_VllmEngineServicer_to_server

        from serving.grpc.vllm_service import VllmService

        service = VllmService(self._dispatcher, self._settings.served_model_name)
        for listener in self._listeners:
            add_VllmEngineServicer_to_server(service, listener)
        self._service_names.append("vllm.grpc.engine.VllmEngine")

    async def _serve(self) -> None:
        """Ends only if the gateway cannot be started."""
        while not self._engine.ready:
            await asyncio.sleep(_POLL_SECONDS)
        logger.info("The engine is ready.")
        if self._settings.http_port is None:
            await asyncio.Event().wait()
        await self._gateway.supervise(self._engine.parts.max_images)

    async def _publish_health(self) -> None:
        healthy = self._dispatcher.trouble() is None and (self._settings.http_port is None or self._gateway.ready)
        if healthy == self._healthy:
            return
        if self._healthy and (trouble := self._dispatcher.trouble()):
            logger.warning("%s", trouble)
        self._healthy = healthy
        status: Any = health_pb2.HealthCheckResponse.SERVING if healthy else health_pb2.HealthCheckResponse.NOT_SERVING
        for name in self._service_names:
            await self._health.set(name, status)

    async def _drain(self) -> None:
        """Open calls run on until the timeout, a second signal or the engine's death. The rest get an error."""
        self._dispatcher.start_draining()
        self._gateway.start_draining()
        await self._publish_health()
        deadline = time.monotonic() + self._settings.shutdown_timeout
        # The gateway exits once it has passed on its last answer.
        while (self._dispatcher.num_open_requests or self._gateway.running) and time.monotonic() < deadline:
            if self._signals > 1 or self._engine.failure:
                break
            await asyncio.sleep(_POLL_SECONDS)
        if self._engine.ready and self._engine.failure:
            self._dispatcher.close(Refusal(grpc.StatusCode.INTERNAL, "The engine died. The server's log says why."))
        else:
            self._dispatcher.close(Refusal(grpc.StatusCode.UNAVAILABLE, "The server shut down before the call ended."))
        await asyncio.gather(*(listener.stop(_LAST_WORDS_SECONDS) for listener in self._listeners))
        await self._gateway.stop(_LAST_WORDS_SECONDS)

    async def _save_cache(self) -> bool:
        """False if that failed. An earlier save then stays as it was."""
        folder = self._settings.prefix_cache_dir
        if folder is None or not self._options.enable_prefix_caching or not self._engine.ready:
            return True
        # The first call shows that the step before it has ended. The save itself may take any time.
        reached = self._engine.call(lambda: None)
        saved = self._engine.call(partial(self._engine.parts.saver.save, folder))
        while not saved.done():
            stalled = not reached.done() and self._engine.busy_seconds() > self._settings.stall_timeout
            if stalled or self._engine.failure:
                logger.error("The prefix cache was not saved, as the engine has stalled or died.")
                return False
            await asyncio.sleep(_POLL_SECONDS)
        if error := saved.exception():
            logger.error("The prefix cache was not saved to %s: %s", folder, error)
            return False
        logger.info("The prefix cache is saved in %s.", folder)
        return True


def _start_engine(options: Options, settings: Settings) -> EngineParts:
    parts = start(options, allow_image_paths=False)
    if settings.http_port is not None and parts.rules.tokenizer is None:
        raise ValueError("--http-port needs a tokenizer, and the model's folder has none.")
    if (folder := settings.prefix_cache_dir) is not None and holds_a_save(folder):
        try:
            parts.saver.load(folder)
        except ValueError as error:  # new weights must not keep a replica from starting
            logger.warning("%s Starting with an empty cache, which replaces that one on the way down.", error)
    # JAX leaves very many long-lived objects, and every full collection would stop all streams to walk them.
    gc.collect()
    gc.freeze()
    gc.collect()  # resets the collector's count of old objects, which decides how often it runs
    return parts


def _report_death(error: BaseException, *, started: bool) -> int:
    if isinstance(error, ValueError) and not started:
        logger.error("%s", error)
        return 2
    logger.critical("The engine died.", exc_info=error)
    return 1

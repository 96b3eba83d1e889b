"""Starts the SMG gateway in front of this server, and starts it again if it dies."""

import asyncio
import json
import logging
import ssl
import sys
import time
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection

import psutil
from grpc.aio import ServicerContext

from serving.grpc import gateway_process
from serving.grpc.settings import Settings

logger = logging.getLogger(__name__)

_START_TIMEOUT = 120.0
_PEERS_TRUSTED_FOR = 1.0


class GatewayFailure(Exception):
    pass


class Gateway:
    """The gateway speaks neither TLS nor API keys to an engine, so it gets a plain loopback port of its own."""

    def __init__(self, settings: Settings) -> None:
        self.ready = False
        self.engine_port = 0
        self._settings = settings
        self._process: asyncio.subprocess.Process | None = None
        self._peers: frozenset[str] = frozenset()
        self._peers_read_at = 0.0

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.returncode is None

    def admits(self, context: ServicerContext) -> bool:
        """With an API key, that port serves only connections that the gateway's process holds."""
        if self._settings.api_key is None:
            return True
        if context.peer() not in self._peers or time.monotonic() > self._peers_read_at + _PEERS_TRUSTED_FOR:
            self._peers, self._peers_read_at = self._connections(), time.monotonic()
        return context.peer() in self._peers

    async def supervise(self, max_images: int) -> None:
        """Runs until cancelled. Raises GatewayFailure if a start fails."""
        settings = self._settings
        http_port = settings.http_port or settings.free_port()
        while True:
            metrics_port = settings.gateway_metrics_port or settings.free_port()
            # In a session of its own, so that Ctrl-C in a terminal reaches the server alone, which drains.
            self._process = process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", gateway_process.__file__),
                stdin=asyncio.subprocess.PIPE,
                stdout=sys.stderr,
                start_new_session=True,
            )
            assert process.stdin is not None
            process.stdin.write(json.dumps(self._flags(http_port, metrics_port, max_images)).encode() + b"\n")
            await self._until_ready(process, http_port)
            self.ready = True
            scheme = "https" if settings.ssl_certfile else "http"
            logger.info("The gateway's metrics are at http://%s/metrics", settings.address(metrics_port))
            logger.info("OpenAI's API is at %s://%s/v1", scheme, settings.address(http_port))
            status = await process.wait()
            self.ready = False
            logger.error("The gateway exited with status %d. Starting it again.", status)

    def start_draining(self) -> None:
        if self._process is not None:
            with suppress(ProcessLookupError):
                self._process.terminate()

    async def stop(self, patience: float) -> None:
        """Give a draining gateway `patience` seconds to pass on the last errors, then kill it."""
        if self._process is None:
            return
        with suppress(TimeoutError):
            await asyncio.wait_for(self._process.wait(), patience)
        with suppress(ProcessLookupError):
            self._process.kill()
        await self._process.wait()

    def _flags(self, http_port: int, metrics_port: int, max_images: int) -> list[str]:
        settings = self._settings
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        flags = {
            "host": host,
            "port": http_port,
            "prometheus-host": settings.host,
            "prometheus-port": metrics_port,
            "worker-urls": f"grpc://127.0.0.1:{self.engine_port}",
            "policy": "round_robin",  # with one engine, an index of prefixes would only take memory
            "api-key": settings.api_key,
            "tls-cert-path": settings.ssl_certfile,
            "tls-key-path": settings.ssl_keyfile,
            "reasoning-parser": settings.reasoning_parser,
            "tool-call-parser": settings.tool_call_parser,
            "max-payload-size": settings.max_message_bytes,
            "mm-per-request-image-limit": max_images or None,  # its own is 10
            "mm-allowed-media-domains": "none.invalid",  # no such host can exist, so it fetches no URL for a client
            "shutdown-grace-period-secs": int(settings.shutdown_timeout) + 1,
            "worker-startup-check-interval": 1,
            "health-check-interval-secs": 2,
            "log-level": "error",
        }
        # With one engine, a retry would meet the same full queue, and an open breaker would refuse everyone.
        switches = ["--disable-retries", "--disable-circuit-breaker"]
        return [f"--{name}={value}" for name, value in flags.items() if value is not None] + switches

    async def _until_ready(self, process: asyncio.subprocess.Process, port: int) -> None:
        deadline = time.monotonic() + _START_TIMEOUT
        while not await asyncio.to_thread(self._answers, port):
            if process.returncode is not None:
                raise GatewayFailure(f"The gateway exited with status {process.returncode} while starting.")
            if time.monotonic() > deadline:
                raise GatewayFailure(f"The gateway did not get ready within {_START_TIMEOUT:.0f} s.")
            await asyncio.sleep(0.1)

    def _answers(self, port: int) -> bool:
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self._settings.host, self._settings.host)
        connection = HTTPConnection(host, port, timeout=2)
        if self._settings.ssl_certfile:
            # The peer is our own child, nothing secret is sent, and the certificate need not name this address.
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            connection = HTTPSConnection(host, port, timeout=2, context=context)
        with closing(connection), suppress(OSError, HTTPException):
            connection.request("GET", "/readiness")
            return connection.getresponse().status == 200
        return False

    def _connections(self) -> frozenset[str]:
        """The gateway's own ends, as gRPC names peers."""
        with suppress(psutil.Error):
            if self._process is not None:
                connections = psutil.Process(self._process.pid).net_connections("tcp4")
                ours = (each for each in connections if each.raddr and each.raddr.port == self.engine_port)
                return frozenset(f"ipv4:{each.laddr.ip}:{each.laddr.port}" for each in ours)
        return frozenset()

"""Every route of the HTTP port."""

import re

from starlette.routing import Router
from starlette.types import ASGIApp

from serving.http import (
    completion_routes,
    decision_routes,
    gateway_routes,
    responses_routes,
    router_routes,
    status_routes,
    tokenizer_routes,
)
from serving.http.backend import Backend
from serving.http.guard import Guard

OPEN_PATHS = re.compile(r"/health|/liveness|/readiness|/loads|/metrics|/v1/models(/.*)?")
"""A GET of these needs no key, as probes and scrapers can send none."""


def new_app(backend: Backend) -> ASGIApp:
    routes = [
        *completion_routes.routes(backend),
        *responses_routes.routes(backend),
        *decision_routes.routes(backend),
        *status_routes.routes(backend),
        *tokenizer_routes.routes(backend),
        *router_routes.routes(backend),
        *gateway_routes.routes(backend),
    ]
    return Guard(Router(routes, redirect_slashes=False), OPEN_PATHS, backend.settings, backend.metrics)

"""A scheduler as an HTTP service."""

import ipaddress
import secrets
import threading
from collections import OrderedDict
from collections.abc import Awaitable, Callable

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.exposition import CONTENT_TYPE_LATEST

from sojourn.errors import InputError
from sojourn.scheduler.offer import Scheduler, ask, over_selection_of
from sojourn.scheduler.service import wire
from sojourn.scheduler.service.remote import TOKEN_VARIABLE

MAX_BYTES = 16 << 20
MAX_RUNS = 256  # the least recently heard run loses its state, and starts afresh if it returns


def create_app(make_scheduler: Callable[[], Scheduler], token: str = "") -> FastAPI:
    # The stock documentation pages load their scripts from elsewhere; /openapi.json stays.
    app = FastAPI(title="Sojourn scheduler", version="1", docs_url=None, redoc_url=None)
    registry = CollectorRegistry()
    answers = Counter("sojourn_requests", "Requests, by status", ["status"], registry=registry)
    vehicles = Counter("sojourn_vehicles", "Vehicles decided on", registry=registry)
    seconds = Histogram("sojourn_decision_seconds", "Time to decide on an offer", registry=registry)
    runs: OrderedDict[str, Scheduler] = OrderedDict()
    lock, over_selection = threading.Lock(), over_selection_of(make_scheduler())

    @app.middleware("http")
    async def guard(
        request: Request, call_next: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        response = _refusal(request, token) or await call_next(request)
        answers.labels(response.status_code).inc()
        return response

    @app.exception_handler(RequestValidationError)
    def explain(_: Request, error: RequestValidationError) -> Response:
        # FastAPI's own answer would echo the whole input back.
        problems = [{"loc": each["loc"], "msg": each["msg"]} for each in error.errors()[:5]]
        return JSONResponse({"detail": problems}, 422)

    @app.post("/v1/schedule", response_model=wire.Answer)
    def schedule(request: wire.Request) -> Response:
        """Return a plan for one offer. The caller applies the hard limits to it."""
        with lock, seconds.time():
            scheduler = runs[request.run] = runs.get(request.run) or make_scheduler()
            runs.move_to_end(request.run)
            if len(runs) > MAX_RUNS:
                runs.popitem(last=False)
            plan = ask(scheduler, request.offer())
        vehicles.inc(len(request.vehicles.node_id))
        return Response(wire.Answer.of(plan).model_dump_json(), media_type="application/json")

    @app.get("/v1/policy")
    def policy() -> wire.Policy:
        return wire.Policy.model_construct(over_selection=over_selection, wants_snr=True)

    @app.get("/health")
    def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/metrics")
    def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    return app


def serve(make_scheduler: Callable[[], Scheduler], host: str, port: int, token: str) -> None:
    if not (token or _is_loopback(host)):
        raise InputError(f"To listen on {host}, the service needs a token in {TOKEN_VARIABLE}.")
    uvicorn.run(create_app(make_scheduler, token), host=host, port=port, access_log=False)


def _refusal(request: Request, token: str) -> Response | None:
    """Refuse a request by its headers alone, before any of the body is read."""
    given = request.headers.get("authorization", "").encode()
    needs_token = token and request.url.path != "/health"
    if needs_token and not secrets.compare_digest(given, f"Bearer {token}".encode()):
        return JSONResponse({"detail": "a bearer token is needed"}, 401)
    length = request.headers.get("content-length", "")
    if request.method == "POST" and (
        not length.isdigit() or "transfer-encoding" in request.headers
    ):
        return JSONResponse({"detail": "Content-Length is needed"}, 411)
    if length.isdigit() and int(length) > MAX_BYTES:
        return JSONResponse({"detail": f"the limit is {MAX_BYTES} bytes"}, 413)
    return None


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"

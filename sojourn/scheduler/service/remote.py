"""A scheduler that lives in a service. While that is slow, gone or wrong, `greedy` stands in."""

import logging
import os
import secrets
import threading
import time
import weakref
from concurrent.futures import Future

import httpx
from pydantic import ValidationError

from sojourn.errors import InputError
from sojourn.scheduler.offer import Offer, Plan
from sojourn.scheduler.policies.baselines import Greedy
from sojourn.scheduler.service import wire
from sojourn.storage.state import State

TOKEN_VARIABLE = "SOJOURN_SCHEDULER_TOKEN"  # not a setting, since settings are saved and shared
RETRY_AFTER_S = 10.0
MAX_TIMEOUT_S = 86_400.0  # sockets and locks refuse an infinite one
MAX_BASE_BYTES, MAX_VEHICLE_BYTES = 1 << 16, 256  # of an answer, and more for each vehicle

_FAILURES = (httpx.HTTPError, httpx.InvalidURL, TimeoutError, ValueError)

log = logging.getLogger("flwr.sojourn")


class Remote:
    def __init__(self, url: str, timeout_s: float = 2.0, stand_in: Greedy | None = None) -> None:
        self._url, self._run, self._stand_in = url, secrets.token_hex(16), stand_in or Greedy()
        self._connection = _Connection(url, min(timeout_s, MAX_TIMEOUT_S))
        self._retry_s = 0.0
        # The round and the deadline of the offer since which the service has left the fleet idle.
        self._idle_since: tuple[int, float] | None = None
        self.fallbacks: list[int] = []  # the rounds in which `greedy` stood in
        try:
            answer = self._connection.request("GET", "/v1/policy", None, MAX_BASE_BYTES)
            policy = wire.Policy.model_validate_json(answer)
        except ValidationError as error:
            raise InputError(
                f"The service at {url} gave a wrong answer to /v1/policy ({_cause(error)}). "
                "Correct the service, or set scheduler.name to another scheduler."
            ) from None
        except _FAILURES as error:
            raise InputError(
                f"No scheduler answers at {url} ({_cause(error)}). Start one with "
                f"`sojourn scheduler serve`, and set {TOKEN_VARIABLE} if it has a token."
            ) from None
        self.over_selection, self._wants_snr = policy.over_selection, policy.wants_snr

    @property
    def complaint(self) -> str:
        """The reason why nobody is at work, if the service is the cause."""
        if self._idle_since is None:
            return ""
        return f"the scheduler at {self._url}: it gave work to nobody, though vehicles had time"

    def state_dict(self) -> State:
        return {"fallbacks": self.fallbacks, "run": self._run, "idle_since": self._idle_since}

    def load_state_dict(self, state: State) -> None:
        self.fallbacks, self._run = state["fallbacks"], state["run"]
        self._idle_since = state.get("idle_since")

    def schedule(self, offer: Offer) -> Plan:
        if time.monotonic() >= self._retry_s:
            try:
                plan = self._ask(offer)
            except _FAILURES as error:
                self._retry_s = time.monotonic() + RETRY_AFTER_S
                log.warning("%s failed (%s); greedy stands in.", self._url, _cause(error))
            else:
                if not self._keeps_fleet_idle(offer, plan):
                    return plan
                if offer.server_round not in self.fallbacks[-1:]:
                    log.warning("%s keeps giving work to nobody; greedy stands in.", self._url)
        if offer.server_round not in self.fallbacks[-1:]:
            self.fallbacks.append(offer.server_round)
        return self._stand_in.schedule(offer)

    def _ask(self, offer: Offer) -> Plan:
        request, vehicles = wire.Request.of(self._run, offer, self._wants_snr), len(offer.vehicles)
        body = request.model_dump_json(exclude_none=True)
        max_bytes = MAX_BASE_BYTES + MAX_VEHICLE_BYTES * vehicles
        answer = self._connection.request("POST", "/v1/schedule", body, max_bytes)
        return wire.Answer.model_validate_json(answer).plan(vehicles)

    def _keeps_fleet_idle(self, offer: Offer, plan: Plan) -> bool:
        """A policy may wait for better vehicles, but not beyond a round in which nobody works."""
        if self._idle_since is None and (offer.in_flight or offer.round_steps):
            return False
        if offer.fill(plan):
            self._idle_since = None
            return False
        if not offer.fill(self._stand_in.schedule(offer)):
            return False
        self._idle_since = self._idle_since or (offer.server_round, offer.deadline_s)
        server_round, deadline_s = self._idle_since
        return offer.server_round > server_round or offer.now_s >= deadline_s


class _Connection:
    """HTTP requests whose time and size are bounded as a whole.

    The timeouts of httpx start afresh with every byte, so each request runs in a thread that
    the caller can leave behind.
    """

    def __init__(self, url: str, timeout_s: float) -> None:
        self._url, self._timeout_s = url, timeout_s
        self._headers = {"content-type": "application/json", "accept-encoding": "identity"}
        if token := os.environ.get(TOKEN_VARIABLE):
            self._headers["authorization"] = f"Bearer {token}"
        self._client: httpx.Client | None = None

    def request(self, method: str, path: str, body: str | None, max_bytes: int) -> bytearray:
        if self._client is None or self._client.is_closed:
            self._client = httpx.Client(
                base_url=self._url, headers=self._headers, timeout=self._timeout_s, trust_env=False
            )
            weakref.finalize(self, self._client.close)
        client, answer = self._client, Future[bytearray]()

        def exchange() -> None:
            try:
                with client.stream(method, path, content=body) as response:
                    content = _read(response, max_bytes)
                answer.set_result(content)
            except Exception as error:
                answer.set_exception(error)

        threading.Thread(target=exchange, daemon=True).start()
        try:
            return answer.result(self._timeout_s)
        except (TimeoutError, httpx.TimeoutException):
            client.close()  # which ends the thread at its next read
            raise TimeoutError(
                f"no whole answer within scheduler.timeout-s, {self._timeout_s:g} s"
            ) from None


def _read(response: httpx.Response, max_bytes: int) -> bytearray:
    if not response.is_success:
        raise ValueError(f"HTTP status {response.status_code}")
    content = bytearray()
    for chunk in response.iter_raw():  # not decompressed, or a small chunk could fill the memory
        content += chunk
        if len(content) > max_bytes:
            raise ValueError(f"the answer is longer than {max_bytes} bytes")
    return content


def _cause(error: Exception) -> str:
    """Return one short line, whatever the service has put into the error."""
    text = str(error) or type(error).__name__
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        text = f"{'.'.join(map(str, first['loc'])) or 'the answer'}: {first['msg']}"
    return " ".join(text.split())[:200]

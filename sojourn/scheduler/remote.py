"""A scheduler that lives in a service. While that is slow or gone, `greedy` stands in."""

import logging
import os
import secrets
import time
import weakref

import httpx

from sojourn.errors import InputError
from sojourn.scheduler import wire
from sojourn.scheduler.greedy import Greedy
from sojourn.scheduler.offer import Offer, Plan

TOKEN_VARIABLE = "SOJOURN_SCHEDULER_TOKEN"  # not a setting, since settings are saved and shared
RETRY_AFTER_S = 10.0

log = logging.getLogger("flwr.sojourn")


class Remote:
    SAVED = ("fallbacks", "_run")

    def __init__(self, url: str, timeout_s: float = 2.0, stand_in: Greedy | None = None) -> None:
        headers = {"content-type": "application/json"}
        if token := os.environ.get(TOKEN_VARIABLE):
            headers["authorization"] = f"Bearer {token}"
        self._url, self._run, self._stand_in = url, secrets.token_hex(16), stand_in or Greedy()
        self._retry_s = 0.0
        self.fallbacks: list[int] = []  # the rounds in which `greedy` stood in
        try:
            self._client = httpx.Client(
                base_url=url, headers=headers, timeout=timeout_s, trust_env=False
            )
            weakref.finalize(self, self._client.close)
            policy = self._client.get("/v1/policy").raise_for_status().json()
            self.over_selection: float | None = policy["over_selection"]
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"No scheduler answers at {url} ({str(error).splitlines()[0]}). Start one with "
                f"`sojourn scheduler serve`, and set {TOKEN_VARIABLE} if it has a token."
            ) from None

    def schedule(self, offer: Offer) -> Plan:
        if time.monotonic() >= self._retry_s:
            try:
                body = wire.Request.of(self._run, offer).model_dump_json()
                response = self._client.post("/v1/schedule", content=body).raise_for_status()
                return wire.Answer.model_validate_json(response.content).plan(len(offer.vehicles))
            except (httpx.HTTPError, ValueError) as error:
                self._retry_s = time.monotonic() + RETRY_AFTER_S
                log.warning("%s failed (%s); greedy stands in.", self._url, type(error).__name__)
        if offer.server_round not in self.fallbacks[-1:]:
            self.fallbacks.append(offer.server_round)
        return self._stand_in.schedule(offer)

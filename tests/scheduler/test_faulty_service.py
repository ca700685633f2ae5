"""A scheduler's service that is slow byte by byte, or whose answers are wrong or of no use."""

import contextlib
import gzip
import json
import math
import threading
import time
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from sojourn.config import registry, settings
from sojourn.errors import InputError, RunFailedError
from sojourn.scheduler.factory import build_scheduler
from sojourn.scheduler.service import wire
from sojourn.scheduler.service.remote import Remote
from sojourn.server import checkpoint
from tests.scheduler.offers import offer
from tests.stage import run

OK = b"HTTP/1.0 200 OK\r\n"
OFFER, GREEDY_ROWS = offer([2, 1], [99, 99]), [1, 0]
GOOD = {"rows": [0], "window_s": [50, 50], "bandwidth_share": [1, 1], "alpha_exponent": [0.5, 1.1]}
TRICKLE_S = 30


def says(body):
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    return lambda request: [OK + b"\r\n" + content]


def trickles(start, piece, pause_s=0.02):
    def pieces(request):
        yield start
        end_s = time.monotonic() + TRICKLE_S
        while time.monotonic() < end_s:
            time.sleep(pause_s)
            yield piece

    return pieces


def plans(rows, window_s):
    def pieces(request):
        ones = [1] * len(request["vehicles"]["node_id"])
        columns = {"bandwidth_share": ones, "alpha_exponent": ones}
        return says({"rows": rows, "window_s": [window_s] * len(ones), **columns})(request)

    return pieces


@contextlib.contextmanager
def service(schedule=None, policy=None):
    """Each argument gives the pieces of a route's raw response. All connections end with it."""
    policy = policy or says({"over_selection": None})

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send(policy(None))

        def do_POST(self):
            self.send(schedule(json.loads(self.rfile.read(int(self.headers["content-length"])))))

        def send(self, pieces):
            with contextlib.suppress(OSError):
                for piece in pieces:
                    self.wfile.write(piece)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = False
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


ENDLESS = {
    "headers": (trickles(OK + b"x-padding: ", b"x"), 0.5, "scheduler.timeout-s"),
    "interim answers": (trickles(b"", b"HTTP/1.1 102 Processing\r\n\r\n"), 0.5, "timeout-s"),
    "slow body": (trickles(OK + b"\r\n", b" "), 0.5, "scheduler.timeout-s"),
    "large body": (trickles(OK + b"\r\n", b" " * 50_000), 60, "longer than"),
}


@pytest.mark.parametrize(("answer", "timeout_s", "cause"), ENDLESS.values(), ids=ENDLESS)
def test_an_endless_answer_is_cut_off(answer, timeout_s, cause, caplog):
    began_s = time.monotonic()
    with service(policy=answer) as url, pytest.raises(InputError, match=cause):
        Remote(url, timeout_s)
    with service(answer) as url:
        remote = Remote(url, timeout_s)
        assert remote.schedule(OFFER).rows.tolist() == GREEDY_ROWS
    assert cause in caplog.text
    assert time.monotonic() - began_s < TRICKLE_S / 2  # so the connections were closed as well


def test_the_service_is_used_again_after_a_timeout(monkeypatch):
    monkeypatch.setattr("sojourn.scheduler.service.remote.RETRY_AFTER_S", 0)
    answers = iter([ENDLESS["slow body"][0], says(GOOD)])
    with service(lambda request: next(answers)(request)) as url:
        remote = Remote(url, 1)
        assert [remote.schedule(OFFER).rows.tolist() for _ in range(2)] == [GREEDY_ROWS, [0]]


@pytest.mark.parametrize("value", [math.nan, math.inf, "2", "NaN", True, [1], -1, 0, 0.5, 1e9])
def test_a_wrong_over_selection_is_refused_at_the_start(value):
    with (
        service(policy=says({"over_selection": value})) as url,
        pytest.raises(InputError, match="over_selection"),
    ):
        Remote(url, 60)


@pytest.mark.parametrize("body", [b"", b"[]", b"{}", b"\xff", b"[" * 50_000], ids=range(5))
def test_what_is_no_policy_is_refused_at_the_start(body):
    with service(policy=says(body)) as url, pytest.raises(InputError, match="/v1/policy"):
        Remote(url, 60)


FIRST_COLUMNS = """node_id position_m velocity_mps step_s prepare_s examples full_steps steps_left
    quality bandwidth_hz download_bps upload_bps sojourn_s typical_sojourn_s cell turns deliveries
    last_round loss"""
FIRST_KEYS = """run vehicles in_flight server_round now_s deadline_s places model_bits band_hz
    overhead_s keeps_partial_work least_steps margin elapsed_s round_steps mean_turns
    arrivals_per_s"""


@pytest.mark.parametrize(("wants", "more"), [({}, ""), ({"wants_snr": True}, " snr_db rate_bps")])
def test_a_service_gets_no_key_that_it_may_not_know(wants, more):
    requests, policy = [], says({"over_selection": 1} | wants)
    with service(lambda body: requests.append(body) or says(GOOD)(body), policy) as url:
        Remote(url, 60).schedule(OFFER)
    assert set(requests[0]) == set(FIRST_KEYS.split())
    assert set(requests[0]["vehicles"]) == set((FIRST_COLUMNS + more).split())


def test_a_request_without_snr_makes_an_offer_of_unknown_radios():
    shown = offer([1, 2], [9, 9], attempts=[4, 5], slots=1, mean_attempts=0.5)
    body = wire.Request.of("a", shown).model_dump_json(exclude_none=True)
    read = wire.Request.model_validate_json(body).offer()
    assert (read.past.attempts.tolist(), read.slots, read.mean_attempts) == ([4, 5], 1, 0.5)
    assert read.snr_db.tolist() == [math.inf] * 2


WRONG = [
    *(({"window_s": [v, 9]}, "window_s.0") for v in (math.nan, "NaN", "9", None, 0, -1, -math.inf)),
    ({"window_s": [9, math.nan]}, "window_s.1"),
    ({"window_s": [9]}, "window_s has 1 entries for 2 vehicles"),
    *(({"rows": [v]}, "rows") for v in (2, -1, 10**30, 0.5, "0", True)),
    *(({"bandwidth_share": [v, 1]}, "bandwidth_share.0") for v in (math.nan, math.inf, -1, "1")),
    *(({"alpha_exponent": [v, 1]}, "alpha_exponent.0") for v in (math.nan, -math.inf, "1")),
    ({"alpha_exponent": []}, "alpha_exponent has 0 entries"),
]
UNREADABLE = [
    (says(b"[" * 50_000), "Invalid JSON"),
    (says(b"null"), "should be an object"),
    (lambda _: [b"HTTP/1.0 503 Busy\r\n\r\n"], "503"),
    (lambda _: [], "disconnected"),
    (lambda _: [OK + b"content-encoding: gzip\r\n\r\n" + gzip.compress(b" " * 10**7)], "JSON"),
]


@pytest.mark.parametrize(
    ("answer", "cause"), [(says(GOOD | change), cause) for change, cause in WRONG] + UNREADABLE
)
def test_greedy_stands_in_for_a_wrong_answer_and_the_log_says_why(answer, cause, caplog):
    with service(answer) as url:
        remote = Remote(url, 60)
        assert (remote.schedule(OFFER).rows.tolist(), remote.fallbacks) == (GREEDY_ROWS, [1])
    assert cause in caplog.text


def test_a_window_may_be_infinite_and_one_that_is_not_used_may_be_over():
    with service(says(GOOD | {"window_s": ["Infinity", -1]})) as url:
        assert Remote(url, math.inf).schedule(OFFER).window_s.tolist() == [math.inf, -1]


@pytest.mark.parametrize("name", registry.BUILT_IN["scheduler.name"])
def test_the_plans_of_our_own_schedulers_are_valid_answers(name):
    scheduler = build_scheduler(settings.load({"scheduler.name": name}))
    for changes in ({}, {"slots": 1}, {"now_s": 101.0}, {"keeps_partial_work": False}):
        shown = offer([0.1, 1, 2, 1], [np.inf, 30, 9, 0], **changes)
        plan = scheduler.schedule(shown)
        answer = wire.Answer.model_validate_json(wire.Answer.of(plan).model_dump_json())
        assert shown.fill(answer.plan(4)) == shown.fill(plan)
        assert bool(shown.fill(plan)) == (shown.now_s < shown.deadline_s)


@pytest.mark.parametrize("answer", [plans([], 50), plans([0], 1e-9)], ids=["empty", "no time"])
def test_greedy_stands_in_once_a_service_has_left_a_round_idle(answer, tmp_path, caplog):
    with service(answer) as url:
        summary = run(
            tmp_path, scheduler__name=url, scheduler__timeout_s=60, task__model="linear", rounds=3
        )
    assert (summary.scheduler_fallbacks, summary.delivered) == ([2, 3], 12)
    assert f"{url} keeps giving work to nobody" in caplog.text


def test_a_run_that_ends_before_that_names_the_service(tmp_path):
    with service(plans([], 50)) as url, pytest.raises(RunFailedError) as failure:
        run(tmp_path, scheduler__name=url, scheduler__timeout_s=60, task__model="linear", rounds=1)
    assert f"the scheduler at {url}" in str(failure.value)
    assert "deadline" not in str(failure.value)


def test_a_service_may_wait_until_the_deadline_or_while_others_work(tmp_path):
    with service(plans([], 50)) as url:
        remote, resumed = Remote(url, 60), Remote(url, 60)
        for number in (1, 2):
            remote.schedule(replace(OFFER, server_round=number, round_steps=40.0))
        for number in (3, 4):  # greedy could not use these vehicles either
            remote.schedule(offer([1], [0], server_round=number))
        for now_s in (0, 50):
            remote.schedule(replace(OFFER, server_round=5, now_s=now_s))
        assert remote.fallbacks == []
        checkpoint.write(tmp_path / "checkpoint", remote.state_dict())
        checkpoint.restore(tmp_path / "checkpoint", resumed.load_state_dict)
        resumed.schedule(replace(OFFER, server_round=5, now_s=100.0, deadline_s=200.0))
        assert resumed.fallbacks == [5]

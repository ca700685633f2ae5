import contextlib
import http.client
import json
import socket
import threading
import time
from dataclasses import replace

import httpx
import numpy as np
import pytest
import uvicorn

from sojourn.errors import InputError
from sojourn.scheduler import Greedy
from sojourn.scheduler.policies.learned import Learned
from sojourn.scheduler.service import wire
from sojourn.scheduler.service.remote import TOKEN_VARIABLE, Remote
from sojourn.scheduler.service.server import create_app, serve
from tests.scheduler.offers import offer
from tests.stage import QUICK, run


@contextlib.contextmanager
def serving(make=Learned, token=""):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(create_app(make, token), log_level="critical"))
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


def test_a_run_is_the_same_in_process_and_remote(tmp_path):
    sparse = {"traffic.source": "highway", "traffic.density": 3, "task.model": "linear"}
    run(tmp_path / "near", sparse, scheduler__name="mamba", round__vehicles=12)
    with serving() as url:
        summary = run(
            tmp_path / "far",
            sparse,
            scheduler__name=url,
            round__vehicles=12,
            scheduler__timeout_s=60,
        )
        assert 'sojourn_requests_total{status="200"}' in httpx.get(f"{url}/metrics").text
        assert "/v1/schedule" in httpx.get(f"{url}/openapi.json").json()["paths"]
    assert summary.scheduler_fallbacks == []
    near, far = ((tmp_path / name / "attempts.csv").read_text() for name in ("near", "far"))
    assert near == far


def test_concurrent_runs_do_not_mix():
    openings, later = [offer([1, 2, 3], [50] * 3), offer([0.1] * 9, [5] * 9)], offer([1], [30])
    with serving() as url:
        pairs = [(Remote(url, 60), Learned()) for _ in openings]
        for pair, opening in zip(pairs, openings, strict=True):
            for scheduler in pair:
                scheduler.schedule(opening)
        plans = [[scheduler.schedule(later).alpha_exponent for scheduler in pair] for pair in pairs]
    assert plans[0][0] == plans[0][1] != plans[1][0] == plans[1][1]


def test_a_token_guards_all_but_health(monkeypatch):
    with serving(Greedy, token="sesame") as url:
        assert httpx.get(f"{url}/health").status_code == 200
        assert httpx.get(f"{url}/metrics").status_code == 401
        with pytest.raises(InputError, match="401"):
            Remote(url)
        monkeypatch.setenv(TOKEN_VARIABLE, "sesame")
        assert Remote(url).over_selection is None


def test_off_loopback_the_service_needs_a_token(monkeypatch):
    monkeypatch.setattr(uvicorn, "run", lambda *_, **__: pytest.fail("it listened"))
    with pytest.raises(InputError, match=TOKEN_VARIABLE):
        serve(Greedy, "0.0.0.0", 8470, token="")


def test_bad_requests_get_a_4xx():
    good = json.loads(wire.Request.of("a", offer([1, 2], [9, np.inf])).model_dump_json())
    columns = [
        {"step_s": [1]},
        {"step_s": ["NaN", 1]},
        {"full_steps": [0, 0]},
        {"sojourn_s": ["NaN", 1]},
        {"snr_db": [1, 1]},
        {"snr_db": [1], "rate_bps": [1]},
        {"snr_db": ["NaN", 1], "rate_bps": [1, 1]},
    ]
    bad = [good | {"vehicles": good["vehicles"] | change} for change in columns]
    with serving() as url, httpx.Client(base_url=url) as client:
        assert client.post("/v1/schedule", json=good).status_code == 200
        for body in (*bad, good | {"places": 0}, {}, []):
            assert client.post("/v1/schedule", json=body).status_code == 422
        assert client.post("/v1/schedule", content=b"{").status_code == 422
        assert client.post("/v1/schedule", content=iter([b"{}"])).status_code == 411
        with contextlib.closing(http.client.HTTPConnection(url.removeprefix("http://"))) as raw:
            raw.request("POST", "/v1/schedule", headers={"content-length": str(10**10)})
            assert raw.getresponse().status == 413  # without waiting for the body


class Stalls(Greedy):
    def schedule(self, shown):
        time.sleep(1.5 * (shown.server_round > 1))
        return super().schedule(shown)


def test_greedy_stands_in_for_a_slow_service_and_the_record_says_so(tmp_path):
    with serving(Stalls) as url:
        summary = run(tmp_path, scheduler__name=url, scheduler__timeout_s=1, task__model="linear")
    assert json.loads((tmp_path / "summary.json").read_text())["scheduler_fallbacks"] == [2]
    assert summary.rounds == QUICK["rounds"]
    assert "greedy stood in" in summary.describe()


def test_greedy_stands_in_for_a_dead_service():
    with serving() as url:
        remote = Remote(url)
    shown = replace(offer([2, 1], [99, 99]), server_round=7)
    assert (remote.schedule(shown).rows.tolist(), remote.fallbacks) == ([1, 0], [7])

"""The registry receives the nodes' signed beacons, and tells the ServerApp who is where."""

import time
from pathlib import Path

import numpy as np
from fastapi import FastAPI, HTTPException, Request

from sojourn.deploy import beacons
from sojourn.deploy.beacons import Beacon, Fix, Node, Overview, Receipt, Status
from sojourn.deploy.documents import MEMBERS, ROSTER, Member, Members
from sojourn.privacy.keys import is_signed
from sojourn.simulation.traffic.frames import Projection


class Registry:
    def __init__(self, public: Path) -> None:
        self._public = public
        self._heard: dict[str, Beacon] = {}
        self.flower_nodes: dict[str, tuple[int, bool]] = {}  # by name: its id, and if it is online
        self.run_folder, self.run_state = "", "starting"
        self.reload()

    def reload(self) -> None:
        listed = Members.read(self._public / MEMBERS)
        self.members = {member.signing_key: member for member in listed.members}
        self.roster = (self._public / ROSTER).read_text(encoding="utf-8")
        self._projection = listed.origin and Projection.around(*listed.origin)

    def hear(self, key: str, signature: str, body: bytes) -> Receipt:
        """Take a beacon, or raise ValueError. A stale one is ignored, but is told the time."""
        member, now_s = self.members.get(key), time.time()
        if member is None or member.revoked:
            raise ValueError("that key belongs to no member")
        if not is_signed(bytes.fromhex(key), bytes.fromhex(signature), beacons.SIGNED_AS + body):
            raise ValueError("the signature is wrong")
        beacon, last = Beacon.model_validate_json(body), self._heard.get(member.name)
        if abs(beacon.time_s - now_s) < beacons.SILENCE_S and (
            not last or beacon.time_s > last.time_s
        ):
            status = self._in_metres(beacon.status) if member.role == "vehicle" else None
            self._heard[member.name] = beacon.model_copy(update={"status": status})
        return Receipt(time_s=now_s, roster=self.roster, certificate=member.certificate)

    def overview(self) -> Overview:
        return Overview(
            time_s=time.time(),
            roster=self.roster,
            nodes=[self._node(member) for member in self.members.values()],
            run_folder=self.run_folder,
            run_state=self.run_state,
        )

    def _node(self, member: Member) -> Node:
        beacon = self._heard.get(member.name)
        flower_id, online = self.flower_nodes.get(member.name, (None, False))
        return Node(
            **member.model_dump(include={"name", "number", "role", "revoked"}),
            flower_id=flower_id,
            online=online,
            heard_s=beacon.time_s if beacon else None,
            status=beacon.status if beacon else None,
            refuses_roster=bool(beacon and beacon.refuses_roster),
        )

    def _in_metres(self, status: Status | None) -> Status | None:
        if status is None or status.fix is None or not status.fix.in_degrees:
            return status
        # With no origin there are no cells either, and any place will do for one.
        self._projection = self._projection or Projection.around(*status.fix.position)
        position_m = self._projection.to_metres(np.array([status.fix.position]))[0]
        fix = Fix(position=position_m.tolist(), velocity_mps=status.fix.velocity_mps)
        return status.model_copy(update={"fix": fix})


def create_app(registry: Registry) -> FastAPI:
    """Return the registry's HTTP service. The proxy opens only the beacon's route to nodes."""
    app = FastAPI(openapi_url=None)

    @app.post("/v1/beacon")
    async def beacon(request: Request) -> Receipt:
        key, signature = (request.headers.get(name, "") for name in ("key", "signature"))
        try:
            return registry.hear(key, signature, await request.body())
        except ValueError as error:
            raise HTTPException(403, str(error).partition("\n")[0]) from None

    @app.get("/v1/overview")
    async def overview() -> Overview:
        return registry.overview()

    return app

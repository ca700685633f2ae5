"""The trainer is a node's resident service. It alone holds the data, the ledger and the keys.

Whatever reaches its socket comes from the server, and is trusted no more than the server is.
"""

import contextlib
import logging
import math
import socketserver
import ssl
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import httpx
from flwr.app import Context, Message, RecordDict

from sojourn.client import relay
from sojourn.client.app import app
from sojourn.client.mods.masking import OWN_SETTINGS, secure_aggregation_mod
from sojourn.client.mods.privacy import UNMASKED_SETTING, VAULT_SETTING
from sojourn.config import settings
from sojourn.deploy import beacons
from sojourn.deploy.documents import ROSTER, TRAINER, TrainerSettings
from sojourn.deploy.positions import locator
from sojourn.deploy.terms import HELPERS, MIN_COHORT
from sojourn.errors import RefusedError
from sojourn.privacy import keys
from sojourn.privacy.vault import FileVault
from sojourn.protocol import masked_round, records
from sojourn.protocol.fleet import config_of
from sojourn.protocol.flower_internals import ensure_task_identity

if TYPE_CHECKING:
    from sojourn.deploy.vehicle import Vehicle

MAX_SLOT_WAIT_S = 600.0

log = logging.getLogger("flwr.sojourn")


class Trainer:
    def __init__(self, folder: Path, vault: Path) -> None:
        ensure_task_identity()
        self._folder, self._own = folder, TrainerSettings.read(folder / TRAINER)
        self._vault, self._vehicle = FileVault(vault), None
        self._sign, self._public_key = keys.signer(self._vault), keys.vehicle_key(self._vault)
        trust = ssl.create_default_context(cafile=folder / "ca.pem")
        self._client = httpx.Client(verify=trust, timeout=3, trust_env=False)
        self._locate = locator(self._own.position, self._client)
        self._clock_offset_s, self._receipt, self._refusal = 0.0, ("", ""), ""
        if self._own.role == "vehicle":
            from sojourn.deploy.vehicle import Vehicle  # loads torch, which a helper does without

            self._vehicle = Vehicle(self._own, self._vault, folder)
        else:
            given = settings.given(settings.load(self._own.settings))
            keys.set_floor(self._vault, given.get(MIN_COHORT), given.get(HELPERS))

    def answer(
        self, label: dict[str, Any], content: RecordDict
    ) -> tuple[dict[str, Any], RecordDict]:
        try:
            if (self._folder / ROSTER).exists():  # a revocation that does not rely on the server
                self._learn(keys.Roster.from_json((self._folder / ROSTER).read_text()))
            reply = self._reply(Message(content, 0, label["type"]), label["settings"])
        except RefusedError as error:
            return {"error": str(error)}, RecordDict()
        except Exception as error:
            log.error("A message failed with %s.", type(error).__name__)
            return {"error": "its trainer could not read the message"}, RecordDict()
        if reply.has_error():
            return {"error": reply.error.reason}, RecordDict()
        return {}, reply.content

    def log_drives(self) -> None:
        """Start to learn from the vehicle's own drives. Their log lies beside the vault."""
        if self._vehicle and (drive_log := self._vehicle.log_drives(self._vault.path.parent)):
            drive_log.follow(self._locate)

    def send_beacon(self) -> None:
        vehicle, refuses = self._vehicle, bool(self._refusal)
        # Without a status it is not scheduled, so nobody pays for a batch that it would not fill.
        status = None
        if vehicle and not (refuses and vehicle.must_mask):
            status = vehicle.status(self._locate())
        beacon = beacons.Beacon(time_s=self._now_s(), status=status, refuses_roster=refuses)
        body = beacon.model_dump_json().encode()
        signed = {
            "key": self._public_key.hex(),
            "signature": self._sign(beacons.SIGNED_AS + body).hex(),
        }
        response = self._client.post(
            f"https://{self._own.server}/v1/beacon", content=body, headers=signed
        )
        receipt = beacons.Receipt.model_validate_json(response.raise_for_status().content)
        self._clock_offset_s = receipt.time_s - time.time()
        # A refused roster is tried each time, since the owner may have agreed to it meanwhile.
        if (news := (receipt.roster, receipt.certificate)) != self._receipt or refuses:
            keys.take_certificate(self._vault, bytes.fromhex(receipt.certificate))
            refusal = self._learn(keys.Roster.from_json(receipt.roster))
            if refusal and refusal != self._refusal:
                log.warning("This node takes no part: %s. See `sojourn deploy agree`.", refusal)
            self._receipt, self._refusal = news, refusal

    def _learn(self, roster: keys.Roster) -> str:
        """Accept the roster and return "", or return why the node refuses it."""
        try:
            keys.accept(self._vault, roster)
        except RefusedError as error:
            return str(error)
        return ""

    def _reply(self, message: Message, asked: dict[str, Any]) -> Message:
        node_config: dict[str, Any] = {
            VAULT_SETTING: str(self._vault.path),
            "partition-id": self._own.share,
            OWN_SETTINGS: True,
        }
        context = Context(0, 0, node_config, RecordDict(), {})
        if self._vehicle is None or masked_round.fields_of(message):
            return secure_aggregation_mod(message, context, _refuse)
        return self._local_update(self._vehicle, message, context, asked)

    def _local_update(
        self, vehicle: "Vehicle", message: Message, context: Context, asked: dict[str, Any]
    ) -> Message:
        times, began_s = config_of(message), time.monotonic()
        left_s = times.get(records.STOP_AT, math.inf) - self._now_s()
        context.run_config = vehicle.prepare(message, asked, left_s)
        context.state = vehicle.state()
        context.node_config[UNMASKED_SETTING] = not vehicle.must_mask
        try:
            reply = app(message, context)
        finally:
            vehicle.finish(began_s)
        time.sleep(min(max(times.get(records.UPLOAD_AT, 0) - self._now_s(), 0), MAX_SLOT_WAIT_S))
        return reply

    def _now_s(self) -> float:
        return time.time() + self._clock_offset_s


def _refuse(message: Message, context: Context) -> Message:
    raise RefusedError("a helper does not train")


def serve(folder: Path, vault: Path, socket: Path) -> None:
    trainer = Trainer(folder, vault)
    trainer.log_drives()

    class Handler(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            # A health check sends nothing, and the server's app may send anything.
            with contextlib.suppress(Exception), relay.accepted(self.request, timeout_s=60) as link:
                relay.write(link, *trainer.answer(*relay.read(link)))

    socket.unlink(missing_ok=True)
    with socketserver.UnixStreamServer(str(socket), Handler) as server:
        threading.Thread(target=_send_beacons, args=[trainer], daemon=True).start()
        server.serve_forever()


def _send_beacons(trainer: Trainer) -> None:
    trouble = "not yet heard"
    while True:
        before, trouble = trouble, ""
        try:
            trainer.send_beacon()
        except (httpx.HTTPError, ValueError, RefusedError) as error:
            trouble = str(error).partition("\n")[0] or type(error).__name__
        if trouble != before:
            log.warning("Beacon: %s", trouble or "the server hears this node.")
        time.sleep(beacons.BEACON_S)

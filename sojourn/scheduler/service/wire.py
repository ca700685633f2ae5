"""An Offer and a Plan as the service's JSON."""

import math
from dataclasses import asdict, fields
from typing import Annotated, Any, Self

import numpy as np
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    FailFast,
    Field,
    create_model,
    model_validator,
)

from sojourn.protocol.fleet import UNLIMITED_STEPS, Assignment, VehicleStatus
from sojourn.scheduler.offer import MAX_OVER_SELECTION, Choice, Experience, Offer, Plan

MAX_VEHICLES = 20_000

Amount = Annotated[float, Field(ge=0)]  # may be "Infinity"
Rate = Annotated[float, Field(gt=0)]
Finite = Annotated[float, Field(ge=-1e15, le=1e15)]
Size = Annotated[float, Field(ge=0, le=1e15)]
Count = Annotated[int, Field(ge=0, le=UNLIMITED_STEPS)]
Positive = Annotated[int, Field(ge=1, le=UNLIMITED_STEPS)]
NodeId = Annotated[int, Field(ge=0, lt=2**64)]
Point = tuple[Finite, Finite]
# JSON has no infinity, so this is the one string that an answer may give for a number.
Window = Annotated[float, BeforeValidator(lambda value: math.inf if value == "Infinity" else value)]


def _key(name: str) -> str:
    """Return the JSON key of a field of the offer."""
    return {"slots": "places", "attempts": "turns", "mean_attempts": "mean_turns"}.get(name, name)


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", ser_json_inf_nan="strings")


def _column(name: str) -> Any:
    """Return the type of a column of the offer, which its unit decides unless it is listed."""
    by_unit = {"m": Point, "mps": Point, "s": Size, "hz": Rate, "bps": Rate}
    listed = {"node_id": NodeId, "full_steps": Positive, "quality": Finite, "loss": Size}
    listed |= {"sojourn_s": Amount, "typical_sojourn_s": Amount}
    entry = listed.get(name) or by_unit.get(name.rpartition("_")[2], Count)
    return Annotated[list[entry], Field(max_length=MAX_VEHICLES)]  # type: ignore[valid-type]


_STATUS, _PAST = ([field.name for field in fields(table)] for table in (VehicleStatus, Experience))
_OWN = ["sojourn_s", "typical_sojourn_s", "cell"]
_COLUMNS: dict[str, Any] = {_key(name): (_column(name), ...) for name in _STATUS + _OWN + _PAST}


class Vehicles(create_model("Columns", __base__=_Body, **_COLUMNS)):  # type: ignore[misc]
    """The offer's vehicles, as a table by columns."""

    # These two come only from a run that has read `wants_snr` in the service's policy.
    snr_db: list[Annotated[float, Field(ge=-1e15)]] | None = None
    rate_bps: list[Rate] | None = None

    @model_validator(mode="after")
    def _is_a_table(self) -> Self:
        lengths = {len(column) for _, column in self if column is not None}
        if not self.node_id or len(lengths) > 1:
            raise ValueError("every column needs one entry for each of at least one vehicle")
        if (self.snr_db is None) != (self.rate_bps is None):
            raise ValueError("give both snr_db and rate_bps, or neither")
        return self


class Booking(_Body):
    cell: Count
    slot_s: Size
    upload_end_s: Size
    bandwidth_hz: Rate


class Request(_Body):
    run: Annotated[str, Field(min_length=1, max_length=64)]
    vehicles: Vehicles
    in_flight: Annotated[list[Booking], Field(max_length=MAX_VEHICLES)]
    server_round: Positive
    now_s: Size
    deadline_s: Amount
    places: Annotated[int, Field(ge=1, le=MAX_VEHICLES)]
    model_bits: Size
    band_hz: Rate
    overhead_s: Size
    keeps_partial_work: bool
    least_steps: Positive
    margin: Size
    elapsed_s: Size
    round_steps: Size
    mean_turns: Size
    arrivals_per_s: Size

    @classmethod
    def of(cls, run: str, offer: Offer, with_snr: bool = False) -> Self:
        own = _OWN + ["snr_db", "rate_bps"] * with_snr
        columns = vars(offer.vehicles) | vars(offer.past) | {n: getattr(offer, n) for n in own}
        bookings = [
            Booking(cell=c.cell, upload_end_s=c.upload_end_s, **_booked(asdict(c.assignment)))
            for c in offer.in_flight
        ]
        vehicles = Vehicles(**{_key(name): column.tolist() for name, column in columns.items()})
        scalars = {_key(name): getattr(offer, name) for name in _SCALARS}
        return cls(run=run, vehicles=vehicles, in_flight=bookings, **scalars)

    def offer(self) -> Offer:
        columns = {key: np.array(column) for key, column in self.vehicles}
        columns["node_id"] = np.array(self.vehicles.node_id, np.uint64)
        uplinks = columns["snr_db"], columns["rate_bps"]
        return Offer(
            measure=(lambda: uplinks) if self.vehicles.snr_db else None,
            vehicles=VehicleStatus(*(columns[_key(name)] for name in _STATUS)),
            past=Experience(*(columns[_key(name)] for name in _PAST)),
            in_flight=[
                Choice(-1, Assignment(**_booked(dict(b))), b.cell, b.upload_end_s)
                for b in self.in_flight
            ],
            **{name: columns[name] for name in _OWN},  # type: ignore[arg-type]
            **{name: getattr(self, _key(name)) for name in _SCALARS},
        )


_SCALARS = [
    field.name
    for field in fields(Offer)
    if _key(field.name) in Request.model_fields.keys() - {"vehicles", "in_flight"}
]


class Policy(BaseModel, strict=True):
    over_selection: Annotated[float, Field(ge=1, le=MAX_OVER_SELECTION, allow_inf_nan=False)] | None
    wants_snr: bool = False  # a service that does not know these columns would refuse them


class Answer(_Body, strict=True):
    rows: Annotated[list[Count], FailFast()]
    window_s: Annotated[list[Window], FailFast()]
    bandwidth_share: Annotated[list[Size], FailFast()]  # more than 1 counts as 1
    alpha_exponent: Annotated[list[Finite], FailFast()]  # `Offer.fill` clips it to 0 to 1

    @classmethod
    def of(cls, plan: Plan) -> Self:
        """The plan is not checked here, so that the run that gets it can say what is wrong."""
        columns = np.broadcast_arrays(plan.window_s, plan.bandwidth_share, plan.alpha_exponent)
        lists = [part.tolist() for part in (plan.rows, *columns)]
        return cls.model_construct(**dict(zip(cls.model_fields, lists, strict=True)))

    def plan(self, vehicles: int) -> Plan:
        """Raise ValueError unless this is a plan for an offer of so many vehicles."""
        columns = {name: np.array(column, float) for name, column in self if name != "rows"}
        for name, column in columns.items():
            if len(column) != vehicles:
                raise ValueError(f"{name} has {len(column)} entries for {vehicles} vehicles")
        rows, window_s = np.array(self.rows, np.int64), columns["window_s"]
        if rows.max(initial=0) >= vehicles:
            raise ValueError(f"rows has {rows.max()}, but the offer's last row is {vehicles - 1}")
        # A vehicle that is not chosen may well have no time left.
        wrong = np.isnan(window_s)
        wrong[rows] |= window_s[rows] <= 0
        if wrong.any():
            row = wrong.argmax()
            raise ValueError(f"window_s.{row} should be positive, but is {window_s[row]}")
        return Plan(rows, **columns)


def _booked(values: dict[str, Any]) -> dict[str, Any]:
    return {name: values[name] for name in ("slot_s", "bandwidth_hz")}

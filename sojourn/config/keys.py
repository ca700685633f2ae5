"""Every setting of a run. `app/pyproject.toml` and the docs' table are generated from here."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PrivateAttr, model_validator


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


AnyCase = BeforeValidator(_lower)
NameInAnyCase = BeforeValidator(lambda value: value if ":" in str(value) else _lower(value))


def setting(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


class Section(BaseModel):
    model_config = ConfigDict(
        alias_generator=lambda name: name.replace("_", "-"),
        populate_by_name=True,
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
    )


class EarlyStoppingSettings(Section):
    patience: int = setting(
        0, "Stop after this many rounds with no better validation loss; 0 is never", ge=0
    )
    min_improvement: float = setting(0.0, "φ: a smaller fall in that loss does not count", ge=0)


class TaskSettings(Section):
    name: str = setting(
        "fashion-mnist-sample",
        "`fashion-mnist-sample`, `fashion-mnist`, `emnist`, `cifar10`, `radio`, "
        "a `.npz` file, a folder of images, or `module:attribute`",
    )
    path: str = setting("", "Folder that holds the data set's files")
    split: Annotated[
        Literal["balanced", "byclass", "bymerge", "letters", "digits", "mnist"], AnyCase
    ] = setting("balanced", "Which of EMNIST's splits")
    image_size: int = setting(
        32, "Pixels a side that a folder's images are scaled to", ge=1, le=512
    )
    model: Annotated[
        Literal["lenet", "cnn", "resnet18", "gabor", "mlp", "linear", "sac", "drqn"] | None, AnyCase
    ] = setting(
        None,
        "`lenet`, `cnn`, `resnet18`, `gabor`, `mlp` or `linear`. "
        "Auto is `gabor` for images under DP, `lenet` without, and else `mlp`. "
        "For `radio`: `sac` or `drqn`",
    )
    partition: Annotated[Literal["dirichlet", "iid"], AnyCase] = setting(
        "dirichlet", "How the training data is shared out"
    )
    dirichlet_alpha: float = setting(0.5, "Lower is more uneven in amount and labels", gt=0)
    validation: float = setting(
        0.05, "Share of the training data that the server keeps for its decisions", ge=0, lt=1
    )


class FleetSettings(Section):
    size: int = setting(
        100, "Number of data owners. Auto is 100, or what a user's task brings", ge=1, le=1_000_000
    )
    sample_ms: float = setting(7.0, "Median time to train on one sample with LeNet", gt=0)
    compute_w: float = setting(10.0, "Power drawn while training", ge=0)
    private_slowdown: float = setting(2.0, "How much longer a DP-SGD step takes", ge=1)
    assumed_examples: int = setting(
        600, "Data size of a wrapped app whose replies hide theirs", ge=1
    )
    declared_examples: int | None = setting(
        None,
        "The data size that private vehicles make public. In a simulation, auto is the fleet's "
        "noised mean, or with `privacy.seeded` each vehicle's true size",
        ge=1,
    )
    sample_sigma: float = setting(0.8, "σ of that log-normal time across vehicles", ge=0, le=5)


class TrafficSettings(Section):
    source: str = setting(
        "grid", "`grid`, `highway`, `parked`, a file or folder, or `traci://HOST:PORT` to attach"
    )
    columns: str = setting("", "A table's columns where no header says, as `id,time,lon,lat`")
    duration: float | None = setting(
        None, "Seconds to use from the source's start. Auto is all", gt=0
    )
    density: float | None = setting(
        None,
        "Vehicles per km and lane. Auto is 20 on `highway`, 7 on `grid`, 3 on a map",
        ge=0.1,
        le=120,
    )
    speed_mps: float | None = setting(
        None, "Auto is 30 on `highway`, and a limit of 13.9 on `grid`", ge=1, le=60
    )
    length_m: float | None = setting(None, "Of `highway`. Auto is 1000", ge=200, le=100_000)
    tempo: float = setting(1.0, "Play the traffic this many times as fast", ge=0.1, le=10)
    live: bool = setting(False, "Step SUMO over TraCI, with no cache")
    gui: bool = setting(False, "Watch in sumo-gui; implies `live`")


class RoadsideSettings(Section):
    units: int = setting(1, "Roadside units to place on the busiest spots", ge=1, le=256)
    positions: str = setting("", "Or where they stand, in the traffic's metres: `x,y; x,y`")
    table: str = setting("", "Or a table of them, with columns x and y, or lon and lat")
    radius_m: float = setting(300.0, "Reach of a unit", gt=0)

    @model_validator(mode="after")
    def _one_way_to_place(self) -> Self:
        if (self.units > 1) + bool(self.positions) + bool(self.table) > 1:
            raise ValueError(
                "Give only one of roadside.units, roadside.positions and roadside.table"
            )
        return self


class RadioSettings(Section):
    channel: Annotated[str, NameInAnyCase] = setting(
        "umi",
        "`umi` is 3GPP TR 38.901's street canyon, and `mr-vfl` that paper's Table I. "
        "`module:Class` is your own",
    )
    carrier_ghz: float = setting(5.9, "Carrier frequency", ge=0.5, le=100)
    bandwidth_mhz: float = setting(50.0, "A unit's band, shared by both directions", gt=0)
    unit_dbm: float = setting(30.0, "A unit's transmit power", ge=-50, le=100)
    vehicle_min_mhz: float = setting(10.0, "Narrowest vehicle radio", gt=0)
    vehicle_max_mhz: float = setting(30.0, "Widest vehicle radio", gt=0)
    vehicle_min_dbm: float = setting(23.0, "Weakest vehicle radio", ge=-50, le=100)
    vehicle_max_dbm: float = setting(30.0, "Strongest vehicle radio", ge=-50, le=100)
    shadowing: bool = setting(True, "Shadowing and blocked line of sight, fixed to the map")
    fading: bool = setting(True, "Rician or Rayleigh fading, drawn every 100 ms")
    packet_loss: float = setting(0.01, "Share of packets that are sent again", ge=0, lt=1)
    passing_activity: float = setting(
        0.05, "Chance that a passing vehicle transmits in a given second", ge=0, le=1
    )
    overhead_s: float = setting(0.2, "Fixed cost of each message", ge=0)
    handover_s: float = setting(0.05, "Pause of a transfer that changes cell", ge=0)
    access: Annotated[Literal["ofdma", "noma"], AnyCase] = setting(
        "ofdma", "How a fleet's uploads share the band"
    )
    sub_channels: int = setting(5, "That NOMA divides the band into", ge=1, le=256)
    policy: str = setting(
        "", "A radio task's `policy.safetensors`, to allocate NOMA uploads; else the heuristic does"
    )

    @model_validator(mode="after")
    def _ranges_are_ordered(self) -> Self:
        for unit in ("mhz", "dbm"):
            if getattr(self, f"vehicle_min_{unit}") > getattr(self, f"vehicle_max_{unit}"):
                raise ValueError(f"radio.vehicle-min-{unit} is above radio.vehicle-max-{unit}")
        if self.policy and self.access != "noma":
            raise ValueError("radio.policy needs radio.access=noma")
        return self


class EdgeSettings(Section):
    heterogeneity: Annotated[Literal["low", "medium", "high"], AnyCase] = setting(
        "medium", "How much the radio task's cells differ in processor, load and channel"
    )
    size: Annotated[Literal["small", "paper"], AnyCase] = setting(
        "small", "Of the agents' networks"
    )
    warm_start: str | None = setting(
        None, "A policy file to start from, `public` or `none`. Auto is `public` under DP"
    )
    shared: Annotated[Literal["all", "offsets"] | None, AnyCase] = setting(
        None,
        "What is federated: `all` weights, or three `offsets` of the policy. Auto: these under DP",
    )
    episodes: int = setting(4, "Of 2.5 s each, that a unit plays in a round", ge=1, le=1024)
    replay: int = setting(32, "Episodes that a unit keeps", ge=1, le=4096)
    updates: int = setting(25, "Gradient steps of a unit in a round", ge=1)
    interference_price: float = setting(
        1.3, "What a learner is charged for disturbing other cells; not part of the reward", ge=0
    )
    throughput_weight: float = setting(1.0, "In the reward", ge=0)
    latency_weight: float = setting(1.0, "In the reward", ge=0)
    energy_weight: float = setting(1.0, "In the reward", ge=0)
    fairness_weight: float = setting(0.5, "In the reward", ge=0)


class RoundSettings(Section):
    vehicles: int = setting(20, "Updates that close a round, once the cohort is full", ge=1)
    deadline: float | None = setting(
        30.0,
        "Seconds until a round closes with what it has. Auto fits it to task and radio, "
        "and is 30 for a strategy that takes only finished work",
        gt=0,
    )
    growth: Annotated[Literal["sigmoid", "linear", "constant"], AnyCase] = setting(
        "sigmoid", "How the cohort grows to `round.vehicles`"
    )
    first_vehicles: int | None = setting(None, "Where growth starts. Auto is half", ge=1)
    growth_slope: float | None = setting(None, "The sigmoid's κ1. Auto is 10 / `rounds`", gt=0)
    growth_midpoint: float | None = setting(None, "Its κ2, a round. Auto is `rounds` / 3", ge=0)

    @model_validator(mode="after")
    def _cohort_grows(self) -> Self:
        if (self.first_vehicles or 0) > self.vehicles:
            raise ValueError("round.first-vehicles is above round.vehicles")
        return self


class TrainSettings(Section):
    epochs: int = setting(5, "Passes over its data that a vehicle makes if it has time", ge=1)
    batch_size: int = setting(64, "Largest batch; an epoch is cut into even ones", ge=1)
    learning_rate: float = setting(0.05, "Of local SGD; for `radio`, of Adam", gt=0)
    momentum: float = setting(0.5, "Of local SGD", ge=0, lt=1)
    count_seen: bool = setting(
        False, "Without DP, weigh an update by the examples that it saw, and not all its vehicle's"
    )
    logit_adjustment: float = setting(
        0.0, "How far a vehicle discounts its own mix of labels; 1 is in full", ge=0, le=2
    )


class ClientSettings(Section):
    mods: str = setting(
        "",
        "Flower mods as `module:attribute`, with commas between them. They run inside the privacy "
        "mods",
    )
    trainer: str = setting("", "A `module:Class` that makes the local update in place of ours")


class CompressionSettings(Section):
    name: Annotated[str | None, NameInAnyCase] = setting(
        None, "How uploads are compressed: `none`, or a codec as `module:Class`. Auto is `none`"
    )


class StrategySettings(Section):
    name: str = setting(
        "avfl",
        "`avfl`, `fedavg`, `dhm`, `ruan`, `fednova`, `fedbuff`, `fedasync`, `fadas`, `port`, "
        "or `module:Class`",
    )
    recipe: Annotated[Literal["tuned", "paper"] | None, AnyCase] = setting(
        None,
        "Which [defaults](#defaults-that-depend-on-others) apply, for any strategy: `tuned` or "
        "`paper`. Auto is `tuned` on a built-in data set",
    )
    options: str = setting("", "Further arguments of its constructor, as `eta=0.01, tau=1e-3`")
    amplification: Annotated[Literal["scheduled", "none", "sqrt", "full"], AnyCase] = setting(
        "scheduled", "AVFL's α for a vehicle that did 1/β of its steps: the scheduler's, 1, √β or β"
    )
    max_alpha: float = setting(8.0, "Ceiling of α", ge=1)
    server_momentum: float = setting(0.0, "Momentum on the server", ge=0, lt=1)


class SchedulerSettings(Section):
    name: str = setting(
        "mamba",
        "`mamba`, `greedy`, `random`, `filter`, `oort`, `feddate`, `planner`, a service's URL, "
        "or `module:Class`",
    )
    policy: str = setting("", "`mamba`'s weights; the shipped ones if empty")
    predictor: Annotated[Literal["learned", "kinematic"], AnyCase] = setting(
        "learned", "`learned` or `kinematic` sojourn times"
    )
    predictor_weights: str = setting("", "What `learned` starts from; the shipped weights if empty")
    timeout_s: float = setting(2.0, "Real seconds for a whole exchange with a service", gt=0)
    margin: float = setting(0.1, "ξ: work is planned for a sojourn divided by 1 + ξ", ge=0)
    least_steps: int = setting(1, "A vehicle that fits fewer steps is not scheduled", ge=1)
    fairness_limit: int = setting(
        3, "Turns that a vehicle may be ahead of the least used one before it queues last", ge=0
    )


class PrivacySettings(Section):
    enabled: bool = setting(True, "DP-SGD on every vehicle")
    epsilon: float = setting(8.0, "ε per record, over a vehicle's life", gt=0)
    delta: float = setting(1e-5, "δ of the same guarantee", gt=0, lt=1)
    clip: float = setting(1.0, "Longest gradient of one record; for `radio`, longest update", gt=0)
    turns: int | None = setting(
        None, "Full turns that a budget is spread over. Auto is a little above a fair share", ge=1
    )
    seeded: bool | None = setting(
        None,
        "Draw a simulation's noise from `seed`, so that the run repeats but protects nothing. "
        "Auto is true only for built-in public data",
    )


class SecureAggregationSettings(Section):
    enabled: bool = setting(True, "The server sees only sums")
    helpers: int = setting(2, "Stationary nodes, of which one must be honest", ge=2, le=16)
    min_cohort: int = setting(5, "Fewer updates than this are never opened", ge=3)


class Config(Section):
    seed: int = setting(
        0, "Seeds the data, the fleet, the channel and generated traffic", ge=0, lt=2**31
    )
    rounds: int = setting(30, "Rounds to run", ge=1)
    until_s: float | None = setting(
        None,
        "End at this virtual time instead. `rounds` then only plans the cohort's growth and the "
        "privacy budget",
        gt=0,
    )
    workers: int | None = setting(
        None, "Training processes of `sojourn run`. Auto is one a core", ge=1, le=1024
    )
    device: Annotated[str | None, AnyCase] = setting(
        None, "`cpu`, `cuda` or `cuda:N`. Auto is CUDA when present", pattern=r"^(cpu|cuda(:\d+)?)$"
    )
    out: str = setting("", "The run folder; `runs/<time>` if empty")
    evaluate_every: int = setting(1, "Rounds between tests; 0 is only at the end", ge=0)
    evaluate_on: Annotated[Literal["test", "validation"], AnyCase] = setting(
        "test", "Which data is reported on. Tune on `validation`"
    )

    checkpoint_every_s: float = setting(
        10.0, "Real seconds between checkpoints, at the least", ge=0
    )
    report: bool = setting(True, "Write `report.html` at the end")
    tensorboard: bool = setting(False, "Also log each round for TensorBoard")

    early_stopping: EarlyStoppingSettings = EarlyStoppingSettings()
    task: TaskSettings = TaskSettings()
    fleet: FleetSettings = FleetSettings()
    traffic: TrafficSettings = TrafficSettings()
    roadside: RoadsideSettings = RoadsideSettings()
    radio: RadioSettings = RadioSettings()
    edge: EdgeSettings = EdgeSettings()
    round: RoundSettings = RoundSettings()
    train: TrainSettings = TrainSettings()
    client: ClientSettings = ClientSettings()
    compression: CompressionSettings = CompressionSettings()
    strategy: StrategySettings = StrategySettings()
    scheduler: SchedulerSettings = SchedulerSettings()
    privacy: PrivacySettings = PrivacySettings()
    secure_aggregation: SecureAggregationSettings = SecureAggregationSettings()

    # The defaults that a recipe filled in, by dotted key. `settings.load` passes them as context.
    _implied: dict[str, Any] = PrivateAttr()

    def model_post_init(self, implied: dict[str, Any] | None, /) -> None:
        self._implied = implied or {}

    def is_given(self, key: str) -> bool:
        """Say whether the user set this dotted key. A recipe's default does not count."""
        section, _, name = key.replace("-", "_").rpartition(".")
        settings = getattr(self, section) if section else self
        value = vars(settings)[name]
        is_implied = key in self._implied and self._implied[key] == value
        return name in settings.model_fields_set and not is_implied

    def __eq__(self, other: object) -> bool:
        """Compare the values alone, whoever set them."""
        return isinstance(other, Config) and vars(self) == vars(other)

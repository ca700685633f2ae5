"""Every setting of a run, with its default, its limits and its help text.

`make generate` writes `app/pyproject.toml` and the table in docs/configuration.md from this file.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PrivateAttr, model_validator


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


AnyCase = BeforeValidator(_lower)
NameInAnyCase = BeforeValidator(lambda value: value if ":" in str(value) else _lower(value))


class Section(BaseModel):
    model_config = ConfigDict(
        alias_generator=lambda name: name.replace("_", "-"),
        populate_by_name=True,
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
    )


class EarlyStoppingSettings(Section):
    patience: int = Field(default=0, ge=0)
    """The run stops after this many rounds without a better validation loss. With 0, it never stops
    early."""
    min_improvement: float = Field(default=0.0, ge=0)
    """A fall in the validation loss that is smaller than this (φ) does not count as better."""


class TaskSettings(Section):
    name: str = "fashion-mnist-sample"
    """The task is `fashion-mnist-sample`, `fashion-mnist`, `emnist`, `cifar10`, `signs`, `motion`,
    `radio`, a `.npz` file, a folder of images, or your own as `module:attribute`."""
    path: str = ""
    """The data set's files are read from this folder."""
    split: Annotated[
        Literal["balanced", "byclass", "bymerge", "letters", "digits", "mnist"], AnyCase
    ] = "balanced"
    """The task `emnist` uses this split: `balanced`, `byclass`, `bymerge`, `letters`, `digits` or
    `mnist`."""
    image_size: int = Field(default=32, ge=1, le=512)
    """The images of a folder, and of `signs`, are scaled to squares of this many pixels a side."""
    targets: Annotated[Literal["classes", "numbers"] | None, AnyCase] = None
    """The targets of a `.npz` file are `classes` to tell apart, or `numbers` to predict. Auto
    judges by their values, and stops if they could be either."""
    standardise: bool = True
    """If true, the features and the numeric targets of a `.npz` file are scaled by the mean and
    deviation of its public rows. If false, a file or a folder is taken as it is stored."""
    model: Annotated[str | None, NameInAnyCase] = None
    """The model is `lenet`, `cnn`, `resnet18`, `gabor`, `hog`, `mlp`, `linear`, or a
    [pretrained](pretrained.md) one such as `timm/resnet18.a1_in1k`. Auto
    [suits the task](tasks.md#models). The radio task takes `sac` or `drqn`."""
    finetune: Annotated[Literal["head", "lora", "all"], AnyCase] = "head"
    """Of a pretrained model, only a new `head` is trained, or low-rank adapters too (`lora`), or
    `all` weights."""
    lora_rank: int = Field(default=4, ge=1, le=256)
    """The low-rank adapters have this rank."""
    partition: Annotated[Literal["dirichlet", "iid", "road"], AnyCase] = "dirichlet"
    """The training data is shared out among the vehicles unevenly (`dirichlet`) or evenly (`iid`),
    or lies along the streets for them to collect (`road`)."""
    dirichlet_alpha: float = Field(default=0.5, gt=0)
    """The lower this concentration is, the more the vehicles, or with `road` the districts, differ
    in their amount of data and in their labels."""
    history_s: float = Field(default=600.0, gt=0, le=86_400)
    """Where data is collected on the road, the mean vehicle has driven for this many seconds before
    round 1. At most half of the traffic is used for that."""
    retention_s: float = Field(default=1800.0, ge=10)
    """Of the records that a vehicle collects after round 1 has begun, it keeps those of its last
    this many seconds of driving."""
    validation: float = Field(default=0.05, ge=0, lt=1)
    """The server keeps this share of the training data as validation data, unless the data has its
    own."""


class FleetSettings(Section):
    size: int = Field(default=100, ge=1, le=1_000_000)
    """The fleet has this many vehicles that hold data. Auto is 100, or as many as your own task
    has."""
    sample_ms: float = Field(default=0.5, gt=0)
    """The median vehicle needs this many milliseconds to train LeNet on one sample."""
    step_ms: float = Field(default=9.0, ge=0)
    """The median vehicle needs this many milliseconds for each step, beside its samples' time."""
    flops: Annotated[Literal["training", "forward"], AnyCase] = "training"
    """A sample's time is LeNet's, scaled by the model's FLOPs for `training`, or for its `forward`
    pass alone."""
    compute_w: float = Field(default=10.0, ge=0)
    """A vehicle draws this many watts while it trains."""
    private_slowdown: float = Field(default=2.0, ge=1)
    """Under DP-SGD, a sample takes this many times as long."""
    assumed_examples: int = Field(default=600, ge=1)
    """When `MobileGrid` runs your own Flower app, a node whose replies do not give its data size is
    timed as if it had this many examples."""
    declared_examples: int | None = Field(default=None, ge=1)
    """Under DP, each vehicle announces this many examples in place of its true number. In a
    simulation, auto is the fleet's mean with noise added, or with `privacy.seeded` each vehicle's
    true number."""
    sample_sigma: float = Field(default=0.8, ge=0, le=5)
    """The time for a step varies from vehicle to vehicle, log-normally with this σ."""


class TrafficSettings(Section):
    source: str = "grid"
    """The traffic is `grid`, `highway` or `parked`, comes from a file or a folder, or comes from a
    running SUMO at `traci://HOST:PORT`."""
    columns: str = ""
    """This names the columns of a table that has no header, as in `id,time,lon,lat`."""
    time_unit: Annotated[Literal["s", "ms", "us", "ns", "min", "h"] | None, AnyCase] = None
    """A table's times are in `s`, `ms`, `us`, `ns`, `min` or `h`. Auto follows its header."""
    length_unit: Annotated[Literal["m", "cm", "km", "ft", "mi"] | None, AnyCase] = None
    """A table's positions are in `m`, `cm`, `km`, `ft` or `mi`. Auto follows its header."""
    frame_rate: float | None = Field(default=None, gt=0)
    """A table that counts frames, and not time, has this many in a second. Auto follows its
    layout."""
    classes: Annotated[str, AnyCase] = "road"
    """The traffic's vehicles are its motor vehicles on the `road`, `all` of them, or those of the
    classes listed, as in `passenger,bus,bicycle`."""
    duration: float | None = Field(default=None, gt=0)
    """Only this many seconds from the start of the traffic are used. Auto uses all of it."""
    density: float | None = Field(default=None, ge=0.1, le=120)
    """Generated traffic has this many vehicles per km and lane. Auto is 20 on `highway`, 7 on
    `grid` and 3 on a map."""
    speed_mps: float | None = Field(default=None, ge=1, le=60)
    """This is the speed on `highway` and the speed limit on `grid`, in m/s. Auto is 30 on `highway`
    and 13.9 on `grid`."""
    length_m: float | None = Field(default=None, ge=200, le=100_000)
    """The road of `highway` is this many metres long. Auto is 1000."""
    tempo: float = Field(default=1.0, ge=0.1, le=10)
    """The traffic plays this many times as fast as it was recorded or simulated."""
    live: bool = False
    """If true, SUMO is stepped over TraCI during the run, and the traffic cache is not used."""
    gui: bool = False
    """If true, sumo-gui shows the traffic. This implies `traffic.live`."""


class RoadsideSettings(Section):
    units: int = Field(default=1, ge=1, le=256)
    """This many roadside units (RSUs) are placed where the traffic is densest."""
    positions: str = ""
    """This places the RSUs by hand, as `x,y; x,y` in the traffic's coordinates, in metres."""
    table: str = ""
    """This file lists the RSUs' positions, in columns `x` and `y`, or `lon` and `lat`."""
    radius_m: float = Field(default=300.0, gt=0)
    """An RSU covers the vehicles within this many metres."""

    @model_validator(mode="after")
    def _one_way_to_place(self) -> Self:
        if (self.units > 1) + bool(self.positions) + bool(self.table) > 1:
            raise ValueError(
                "Give only one of roadside.units, roadside.positions and roadside.table"
            )
        return self


class RadioSettings(Section):
    preset: Annotated[Literal["nr-v2x", "802.11p", "cellular", "ideal"], AnyCase] = "nr-v2x"
    """The other keys take their defaults from [this radio](world.md#radios): `nr-v2x`, `802.11p`,
    `cellular`, or an `ideal` one that reaches Shannon's capacity."""
    channel: Annotated[str, NameInAnyCase] = "umi"
    """The path loss model is `umi`, the street canyon of 3GPP TR 38.901; `highway`, from TR 37.885;
    `mr-vfl`, from Table I of the MR-VFL paper; or your own as `module:Class`. Auto is `highway` on
    the traffic of that name, unless the preset says otherwise."""
    carrier_ghz: float = Field(default=5.9, ge=0.5, le=100)
    """The carrier has this frequency, in GHz."""
    bandwidth_mhz: float = Field(default=20.0, gt=0)
    """Each RSU has a band of this many MHz, which uploads and downloads share."""
    unit_dbm: float = Field(default=23.0, ge=-50, le=100)
    """An RSU transmits with this power, in dBm."""
    vehicle_min_mhz: float = Field(default=20.0, gt=0)
    """Each vehicle's radio has a random bandwidth of at least this many MHz."""
    vehicle_max_mhz: float = Field(default=20.0, gt=0)
    """Each vehicle's radio has a random bandwidth of at most this many MHz."""
    vehicle_min_dbm: float = Field(default=23.0, ge=-50, le=100)
    """Each vehicle's radio has a random transmit power of at least this many dBm."""
    vehicle_max_dbm: float = Field(default=23.0, ge=-50, le=100)
    """Each vehicle's radio has a random transmit power of at most this many dBm."""
    unit_dbi: float = Field(default=3.0, ge=-50, le=50)
    """An RSU's antenna has this gain, in dBi."""
    vehicle_dbi: float = Field(default=3.0, ge=-50, le=50)
    """A vehicle's antenna has this gain, in dBi."""
    noise_figure_db: float = Field(default=9.0, ge=0, le=50)
    """Each receiver adds this many dB to the thermal noise."""
    rate: Annotated[Literal["bounded", "shannon", "802.11p"], AnyCase] = "bounded"
    """A link's rate is Shannon's capacity `bounded` by the next three keys, the whole of it
    (`shannon`), or one of the eight rates of `802.11p`."""
    attenuation: float = Field(default=0.6, gt=0, le=1)
    """The bounded rate is this share of Shannon's capacity."""
    max_bits_per_hz: float = Field(default=4.4, ge=0.1)
    """The bounded rate is at most this many bit/s/Hz."""
    min_snr_db: float = Field(default=-10.0, ge=-50, le=50)
    """The bounded rate is zero below this SINR, in dB."""
    shadowing: bool = True
    """If true, links suffer shadowing and blocked lines of sight, which are fixed to places on the
    map."""
    fading: bool = True
    """If true, links suffer Rician or Rayleigh fading, which is drawn anew every 100 ms."""
    packet_loss: float = Field(default=0.01, ge=0, lt=1)
    """This share of the packets is lost and sent again."""
    passing_activity: float = Field(default=0.05, ge=0, le=1)
    """In any one second, a vehicle that is not part of the fleet uses the channel with this
    probability."""
    overhead_s: float = Field(default=0.2, ge=0)
    """Each message takes this many seconds on top of its transfer."""
    handover_s: float = Field(default=0.05, ge=0)
    """A transfer pauses for this many seconds when its vehicle is handed over to another RSU."""
    access: Annotated[Literal["ofdma", "noma"], AnyCase] = "ofdma"
    """Uploads share the band by orthogonal (`ofdma`) or non-orthogonal (`noma`) multiple access."""
    sub_channels: int = Field(default=5, ge=1, le=256)
    """Under NOMA, and in the radio task, the band is divided into this many sub-channels."""
    policy: str = ""
    """This `policy.safetensors`, from a run of the radio task, allocates the NOMA uploads. If it is
    empty, a heuristic does."""

    @model_validator(mode="after")
    def _policy_has_a_use(self) -> Self:
        if self.policy and self.access != "noma":
            raise ValueError("radio.policy needs radio.access=noma")
        return self


class EdgeSettings(Section):
    heterogeneity: Annotated[Literal["low", "medium", "high"], AnyCase] = "medium"
    """The radio task's cells differ in processor, load and channel by a `low`, `medium` or `high`
    amount."""
    size: Annotated[Literal["small", "paper"], AnyCase] = "small"
    """The radio agents' neural networks are `small`, or as large as in the FedHeRM paper
    (`paper`)."""
    warm_start: str | None = None
    """The radio agents start from a policy file, from the shipped policy (`public`) or from nothing
    (`none`). Auto is `public` under DP, and `none` without."""
    shared: Annotated[Literal["all", "offsets"] | None, AnyCase] = None
    """The RSUs federate `all` of their weights, or only three `offsets` of the policy's choices.
    Auto is `offsets` under DP, and `all` without."""
    episodes: int = Field(default=4, ge=1, le=1024)
    """In each round, an RSU plays this many episodes of 2.5 s."""
    replay: int = Field(default=32, ge=1, le=4096)
    """An RSU keeps this many episodes in its replay buffer."""
    updates: int = Field(default=25, ge=1)
    """In each round, an RSU takes this many gradient steps."""
    interference_price: float = Field(default=1.3, ge=0)
    """While it learns, an agent pays this price for interfering with other cells. The reported
    reward leaves it out."""
    throughput_weight: float = Field(default=1.0, ge=0)
    """Throughput has this weight in the radio task's reward."""
    latency_weight: float = Field(default=1.0, ge=0)
    """Latency has this weight in the radio task's reward."""
    energy_weight: float = Field(default=1.0, ge=0)
    """Energy has this weight in the radio task's reward."""
    fairness_weight: float = Field(default=0.5, ge=0)
    """Jain's fairness index has this weight in the radio task's reward."""


class RoundSettings(Section):
    vehicles: int = Field(default=20, ge=1)
    """A round closes on this many updates, once the cohort has grown to its full size."""
    deadline: float | None = Field(default=30.0, gt=0)
    """After this many seconds, a round closes with the updates that it has. Auto fits the deadline
    to the task and the radio, and is 30 for a strategy that takes only finished work."""
    growth: Annotated[Literal["sigmoid", "linear", "constant"], AnyCase] = "sigmoid"
    """The cohort grows to `round.vehicles` along a `sigmoid` or a `linear` curve, or is
    `constant`."""
    first_vehicles: int | None = Field(default=None, ge=1)
    """A growing cohort starts from this many vehicles. Auto is half of `round.vehicles`."""
    growth_slope: float | None = Field(default=None, gt=0)
    """The sigmoid growth has this slope (κ1). Auto is 10 / `rounds`."""
    growth_midpoint: float | None = Field(default=None, ge=0)
    """The sigmoid growth is halfway in this round (κ2). Auto is `rounds` / 3."""

    @model_validator(mode="after")
    def _cohort_grows(self) -> Self:
        if (self.first_vehicles or 0) > self.vehicles:
            raise ValueError("round.first-vehicles is above round.vehicles")
        return self


class TrainSettings(Section):
    epochs: int = Field(default=5, ge=1)
    """In a local update, a vehicle makes this many passes over its data if it has the time."""
    batch_size: int = Field(default=64, ge=1)
    """A batch has at most this many examples. An epoch is cut into batches of even size."""
    learning_rate: float = Field(default=0.05, gt=0)
    """Local SGD uses this learning rate. In the radio task, Adam does."""
    search: bool = False
    """If true, a [short search](training.md) on public data replaces `train.learning-rate`, and a
    run that diverges goes back and lowers it. Setting the rate turns this off."""
    decay: bool = False
    """If true, the learning rate falls linearly towards 0 in the second half of the run."""
    momentum: float = Field(default=0.5, ge=0, lt=1)
    """Local SGD uses this momentum."""
    count_seen: bool = False
    """If true, an update is weighted by the examples that it was trained on, and not by all that
    its vehicle holds. It applies only without DP."""
    logit_adjustment: float = Field(default=0.0, ge=0, le=2)
    """A vehicle corrects its logits for its own mix of labels with this strength: 0 is not at all,
    and 1 is in full."""


class ClientSettings(Section):
    mods: str = ""
    """These Flower mods run on each vehicle, inside its mask. They need privacy.enabled=false.
    Name each as `module:attribute`, with commas between them."""
    trainer: str = ""
    """This `module:Class` makes the local update in place of the built-in trainer."""


class CompressionSettings(Section):
    name: Annotated[str | None, NameInAnyCase] = None
    """Uploads are compressed by this codec, named as `module:Class`, or not at all with `none`.
    Auto is `none`."""


class StrategySettings(Section):
    name: str = "avfl"
    """The aggregation rule is `avfl`, `fedavg`, `dhm`, `ruan`, `fednova`, `fedbuff`, `fedasync`,
    `fadas`, `port`, or your own as `module:Class`."""
    recipe: Annotated[Literal["tuned", "paper"] | None, AnyCase] = None
    """This chooses a set of [defaults](#defaults-that-depend-on-others) for any strategy: `tuned`
    or `paper`. Auto is `tuned`."""
    options: str = ""
    """These further arguments go to the strategy's constructor, as in `eta=0.01, tau=1e-3`."""
    amplification: Annotated[Literal["scheduled", "none", "sqrt", "full"], AnyCase] = "scheduled"
    """AVFL multiplies the update of a vehicle that did 1/β of its steps by α. That is the
    scheduler's choice (`scheduled`), 1 (`none`), √β (`sqrt`) or β (`full`)."""
    max_alpha: float = Field(default=8.0, ge=1)
    """AVFL's factor α is at most this large."""
    server_momentum: float = Field(default=0.0, ge=0, lt=1)
    """The server adds this share of the model's last change to the next one."""
    momentum_restart: bool = False
    """If true, the server drops its momentum whenever a round's change turns back against it."""


class SchedulerSettings(Section):
    name: str = "mamba"
    """The vehicles are chosen by `mamba`, `greedy`, `random`, `filter`, `oort`, `feddate`,
    `planner`, a scheduler service at a URL, or your own `module:Class`."""
    policy: str = ""
    """The `mamba` scheduler loads its weights from this file. If it is empty, the shipped weights
    are used."""
    predictor: Annotated[Literal["learned", "kinematic"], AnyCase] = "learned"
    """How long a vehicle will stay in coverage, its sojourn time, is predicted by a `learned` or a
    `kinematic` model."""
    predictor_weights: str = ""
    """The `learned` predictor starts from the weights in this file. If it is empty, the shipped
    weights are used."""
    timeout_s: float = Field(default=2.0, gt=0)
    """A scheduler service has this many real seconds for a whole exchange."""
    margin: float = Field(default=0.1, ge=0)
    """With this safety margin ξ, work is planned to fit the predicted sojourn time divided by 1 +
    ξ."""
    least_steps: int = Field(default=1, ge=1)
    """A vehicle that has time for fewer local steps than this is not scheduled."""
    fairness_limit: int = Field(default=3, ge=0)
    """Under `greedy`, a vehicle may be this many local updates ahead of the least used one before
    it goes to the back of the queue."""


class PrivacySettings(Section):
    enabled: bool = True
    """If true, every vehicle trains with differential privacy (DP), by DP-SGD."""
    epsilon: float = Field(default=8.0, gt=0)
    """Over a vehicle's whole life, each of its records is protected with this ε."""
    delta: float = Field(default=1e-5, gt=0, lt=1)
    """The (ε, δ) guarantee has this δ."""
    clip: float = Field(default=1.0, gt=0)
    """Each record's gradient is clipped to this norm. In the radio task, the whole update is."""
    turns: int | None = Field(default=None, ge=1)
    """A vehicle's privacy budget is spread over this many full local updates. Auto is a little
    above its fair share of the run."""
    seeded: bool | None = None
    """If true, a simulation draws its noise from `seed`, so that the run repeats exactly but
    protects nothing. Auto is true only for built-in public data."""


class SecureAggregationSettings(Section):
    enabled: bool = True
    """If true, vehicles mask their updates, so that the server sees only sums."""
    helpers: int = Field(default=2, ge=2, le=16)
    """This many stationary nodes help to remove the masks from a sum. At least one of them must be
    honest."""
    min_cohort: int = Field(default=5, ge=3)
    """A sum of fewer updates than this is never unmasked."""


class Config(Section):
    seed: int = Field(default=0, ge=0, lt=2**31)
    """This seeds the data, the fleet, the channel and generated traffic."""
    rounds: int = Field(default=30, ge=1)
    """The run lasts this many rounds."""
    until_s: float | None = Field(default=None, gt=0)
    """If set, the run ends at this virtual time, in seconds. `rounds` then only plans the cohort's
    growth and the privacy budget."""
    workers: int | None = Field(default=None, ge=1, le=1024)
    """`sojourn run` trains in this many processes. Auto is one for each core."""
    device: Annotated[str | None, AnyCase] = Field(default=None, pattern=r"^(cpu|cuda(:\d+)?)$")
    """Training runs on `cpu`, `cuda` or `cuda:N`. Auto is CUDA where it is available."""
    out: str = ""
    """The results go to this run folder. If it is empty, they go to `runs/<time>`."""
    evaluate_every: int = Field(default=1, ge=0)
    """The model is evaluated each time this many rounds have passed. With 0, it is evaluated only
    at the end."""
    evaluate_on: Annotated[Literal["test", "validation"], AnyCase] = "test"
    """The reported scores come from the `test` or the `validation` data. Use `validation` while you
    tune settings."""

    checkpoint_every_s: float = Field(default=10.0, ge=0)
    """At least this many real seconds pass between two checkpoints."""
    report: bool = True
    """If true, the run writes `report.html` when it ends."""
    tensorboard: bool = False
    """If true, each round is also logged for TensorBoard."""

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

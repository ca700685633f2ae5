"""FedHeRM: each roadside unit learns from its own cell, and keeps its replay buffer to itself."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp.typing import ClientAppCallable

from sojourn.client.mods.privacy import UPDATE_LEDGER, UpdateDP
from sojourn.client.plugins import Plugins
from sojourn.client.workload import Workload
from sojourn.config import Config, settings
from sojourn.errors import InputError
from sojourn.numerics import Floats, stream
from sojourn.privacy.budget import Budget
from sojourn.protocol import records
from sojourn.protocol.fleet import config_of
from sojourn.protocol.weighting import HeterogeneityMeasure
from sojourn.protocol.weights import pack, view
from sojourn.radio.edge import SLOT_S, Seen
from sojourn.radio.episodes import EPISODE_SLOTS, METRICS, Scenario
from sojourn.radio.heuristic import Heuristic
from sojourn.scheduler.policies.networks import one_thread
from sojourn.tasks.radio import files
from sojourn.tasks.radio.agent import SIZES, Agent, Experience
from sojourn.tasks.task import digest_tensors

POLICY_FILE = "policy.safetensors"
REWARD_RANGE = (-1.5, 0.5)  # public, for DHM's performance term
_REPLAY = "sojourn.replay"
_BINNED = [Seen.SNR, Seen.BITS]


class RadioUnits(Workload):
    device = torch.device("cpu")  # the networks are too small for a GPU to help
    metrics = METRICS
    has_validation = True
    ledger_name = UPDATE_LEDGER
    privacy_unit = "roadside unit"
    loads_from_settings = False

    def __init__(self, config: Config, scenario: Scenario) -> None:
        units, privacy, edge = scenario.units, config.privacy, config.edge
        if config.is_given("fleet.size") and config.fleet.size != units:
            raise InputError(f"The radio task's nodes are its {units} units: leave fleet.size out.")
        self.config, self.scenario = settings.load(config, {"fleet.size": units}), scenario
        self.plugins = Plugins.load(config)
        self.agent = _first_agent(config)
        self._shares_all = (edge.shared or ("offsets" if privacy.enabled else "all")) == "all"
        self.model = self.agent if self._shares_all else self.agent.offsets
        self._updates, self.budget = privacy.turns or config.rounds, None
        if privacy.enabled:
            self.budget = Budget.calibrate(privacy.epsilon, privacy.delta, 1.0, self._updates)
        slots = edge.episodes * EPISODE_SLOTS
        self.examples, self.full_steps = np.full(units, slots), np.ones(units, np.int64)
        # A local update is one step, which takes as long as its episodes do.
        self.step_cost = np.full(units, slots * SLOT_S / (config.fleet.sample_ms / 1000))
        self.quality = np.ones(units)
        self._bin_edges = self._even_bins()

    @property
    def fleet_config(self) -> Config:
        """The units stand still, and are all alike."""
        kept = self.config.model_dump(by_alias=True, exclude={"traffic", "roadside", "task"})
        return settings.load(kept, {"traffic.source": "parked", "fleet.sample-sigma": 0})

    def train(self, message: Message, context: Context, random: np.random.Generator) -> RecordDict:
        unit, stored = int(context.node_config["partition-id"]), context.state.get(_REPLAY)
        replay = None
        if isinstance(stored, ArrayRecord):
            replay = Experience(*(torch.tensor(view(array)) for array in stored.values()))
        number = config_of(message)[records.SERVER_ROUND]
        replay, reward = self.practise(self.agent, slice(unit, unit + 1), replay, number, random)
        arrays = {name: pack(part.numpy()) for name, part in replay._asdict().items()}
        context.state[_REPLAY] = ArrayRecord(arrays)
        metrics = MetricRecord({records.EXAMPLES: int(self.examples[unit])})
        if HeterogeneityMeasure.from_config(config_of(message)):
            counts, _ = np.histogramdd(_binned(replay.seen.numpy()), self._bin_edges)
            metrics[records.LABEL_COUNTS] = counts.ravel().tolist()
            metrics[records.PERFORMANCE] = float(np.interp(reward, REWARD_RANGE, (0, 1)))
        return RecordDict({records.METRICS: metrics})

    def practise(
        self,
        agent: Agent,
        units: slice,
        replay: Experience | None,
        server_round: int,
        random: np.random.Generator,
    ) -> tuple[Experience, float]:
        """Play one round and learn from these units' cells. Return the replay and the reward."""
        config, edge, cells = self.config, self.config.edge, len(range(self.scenario.units)[units])
        fresh, reward = agent.explore(
            self.scenario, units, edge.episodes, edge.interference_price, random
        )
        replay = fresh.after(replay, cells * edge.replay)
        falling = max(0.0, 1 - (server_round - 1) / config.rounds)
        agent.learn(
            replay, cells * edge.updates, falling * config.train.learning_rate, not self._shares_all
        )
        return replay, reward

    def protect(self, message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        privacy = self.config.privacy
        mod = UpdateDP(
            *(privacy.epsilon, self._updates, privacy.clip, privacy.delta),
            simulated=True,
            seed=None if self.has_secret_noise else self.config.seed,
        )
        return mod(message, context, call_next)

    def noise_deviation(self, budget: Budget, by_examples: bool) -> float:
        return budget.noise * self.config.privacy.clip

    def evaluate(self, on_validation: bool) -> dict[str, float]:
        scenario = self.scenario
        coverage = scenario.validation if on_validation else scenario.test
        with one_thread():
            scores = scenario.score(self.agent.policy(), coverage)
        return scores | {"loss": -scores["reward"]}

    def digest(self) -> bytes:
        return digest_tensors(self.agent.state_dict().values())  # its data is the traffic

    def export(self, folder: Path) -> None:
        files.save(self.agent, folder / POLICY_FILE)

    def _even_bins(self) -> list[Floats]:
        """Return the validation traffic's quartiles, so that the global shares are about even."""
        scenario = self.scenario
        played = scenario.play(Heuristic(), scenario.validation, 4, np.random.default_rng(0))
        values = _binned(played.seen)
        inner: Any = np.quantile(values, [0.25, 0.5, 0.75], axis=0).T if len(values) else [[]] * 2
        return [np.unique([0, *edges, np.inf]) for edges in inner]


def _binned(seen: Any) -> Floats:
    return np.asarray(seen[seen[..., Seen.TASKS] > 0][:, _BINNED], float)


def _first_agent(config: Config) -> Agent:
    name, size = config.task.model or "sac", config.edge.size
    if name not in files.AGENTS:
        raise InputError(f"The radio task needs task.model sac or drqn, and not {name}.")
    start = config.edge.warm_start or ("public" if config.privacy.enabled else "none")
    if start == "none":
        return files.build(name, SIZES[size], int(stream(config.seed, "model").integers(2**32)))
    agent = files.load(files.PUBLIC / f"{name}.safetensors" if start == "public" else Path(start))
    if (files.name_of(agent), agent.size) != (name, SIZES[size]):
        raise InputError(
            f"edge.warm-start={start} is a {files.name_of(agent)} agent of {agent.size}, which "
            f"does not fit task.model={name} and edge.size={size}. Name another, or none."
        )
    return agent

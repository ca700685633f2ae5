"""Supervised learning: each vehicle trains the task's model on its own examples."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from flwr.app import Context, Message, MetricRecord, RecordDict
from flwr.clientapp.typing import ClientAppCallable

from sojourn.client.mods.privacy import is_simulated, privacy_guard_mod, vault_of
from sojourn.client.plugins import Plugins
from sojourn.client.training import Trainer
from sojourn.client.workload import COLLECTED, Workload, device_of
from sojourn.config import Config, settings
from sojourn.config.plugins import describe
from sojourn.config.recipes import noise_is_secret
from sojourn.errors import InputError, RefusedError
from sojourn.numerics import Floats, Ints, stream
from sojourn.privacy.budget import Budget, fair_updates, histogram_noise
from sojourn.privacy.ledger import Ledger, SecureNoise, SeededNoise, noise_for, noisy_histogram
from sojourn.privacy.torch_models import convert, frozen_layers, original_state, preserved, seeded
from sojourn.protocol import records
from sojourn.protocol.codec import from_record, to_record
from sojourn.protocol.fleet import Assignment, config_of
from sojourn.protocol.weighting import HeterogeneityMeasure
from sojourn.tasks import cost, factory, front
from sojourn.tasks.collection import Collection
from sojourn.tasks.drives import ReadHistory, no_history
from sojourn.tasks.features import BLOCK_RECORDS, FeatureStore, is_augmented
from sojourn.tasks.frozen import Frozen
from sojourn.tasks.fusion import optimise_convolutions
from sojourn.tasks.partition import evenness, log_prior
from sojourn.tasks.prepared import TRIAL_RECORDS, PreparedTask, blamed, readable
from sojourn.tasks.task import CPU, BuiltInTask, Examples, digest_data, digest_tensors, join

if TYPE_CHECKING:
    from sojourn.privacy.verification import Method

PERFORMANCE_EXAMPLES = 250
TEST, VALIDATION, PERFORMANCE = "test", "validation", "performance"  # keys of stored features
TRAINER_STATE = "sojourn.trainer"  # the record of a vehicle's state that holds `Trainer.state`


class Supervised(Workload):
    ledger_name = "records"
    privacy_unit = "record"
    frozen: Frozen

    def __init__(
        self, config: Config, noised_counts: Floats | None = None, history: ReadHistory = no_history
    ) -> None:
        """`noised_counts` are those that this run released before it was broken off."""
        self.device, self.plugins = device_of(config.device), Plugins.load(config)
        model_seed = int(stream(config.seed, "model").integers(2**32))
        private = config.privacy.enabled  # read here, so that it does not count as the task's
        with settings.watching() as self.settings_read:
            if (loaded := factory.load(config, history)).collect:
                self.collection = Collection(readable(loaded), config, history())
                loaded, self.loads_from_settings = self.collection.task, False
            self.task = PreparedTask(loaded, model_seed, private)
        if isinstance(loaded, BuiltInTask):
            self.notices, self.metadata = loaded.notices, loaded.metadata
        if unused := ", ".join(map(str, self.task.unused_columns)):
            self.notices = [*self.notices, f"The model does not get these columns: {unused}."]
        self.data, self.model = self.task.vehicles, self.task.model
        if config.is_given("fleet.size") and config.fleet.size != len(self.data):
            raise InputError(
                f"fleet.size is {config.fleet.size}, but the task has {len(self.data)} vehicles."
            )
        self.config = settings.load(config, {"fleet.size": len(self.data)})
        if noise_is_secret(config):
            self._release_counts(noised_counts)
        elif private and self.collection and not config.fleet.declared_examples:
            self._declare(sum(map(len, self.data)) / len(self.data))  # true sizes will not last
        self.converted = _make_private(self.task, config) if config.privacy.enabled else []
        self.frozen = Frozen(self.model, self.task.constants(bool(config.client.trainer)))
        self.features = self._feature_store()
        self.relative_cost = self._relative_cost()
        inputs, targets = self.task.test.batch(np.arange(4) % len(self.task.test))
        fuse = self.device.type == "cpu" and not config.privacy.enabled
        optimise_convolutions(
            self.model, lambda model: self.task.loss(model(inputs), targets), fuse
        )
        self.model.to(self.device)
        declared = self.config.fleet.declared_examples if config.privacy.enabled else None
        self.examples = np.array([declared or len(data) for data in self.data])
        self.full_steps, self.step_cost = self.work_for(self.examples)
        self.budget = self._budget() if config.privacy.enabled else None
        self.quality = self._quality()
        self.metrics, self.has_validation = [*self.task.metrics], self.task.validation is not None

    def _feature_store(self) -> FeatureStore | None:
        """Return the store for the features of the model's frozen front, if it has one."""
        task, self._trains_on_features = self.task, False
        if (found := front.find(task, self.frozen.names, self.config.privacy.enabled)) is None:
            return None
        sizes: dict[Any, int] = {TEST: len(task.test)}
        if task.validation:
            scored = min(len(task.validation), PERFORMANCE_EXAMPLES)
            sizes |= {VALIDATION: len(task.validation), PERFORMANCE: scored}
        # A user's trainer is given the records and the model as they are written.
        if is_steady := not (self.config.client.trainer or any(map(is_augmented, self.data))):
            sizes |= enumerate(map(len, self.data))
        # Where DP-SGD does not trust the model with a batch, the front gets none either.
        is_trusted = task.method is None or _is_single_pass(task.method)
        growing = range(len(self.data) if self.collection else 0)
        store = FeatureStore(found, sizes, growing, BLOCK_RECORDS if is_trusted else 1)
        self._trains_on_features = is_steady and _clips_features_alike(task, store)
        return store

    def _front_skipped(self, is_wanted: bool = True) -> AbstractContextManager[None]:
        return self.features.front.skipped() if self.features and is_wanted else nullcontext()

    @contextmanager
    def rehearsal(self, on_validation: bool = False) -> Iterator[Examples]:
        """Yield public data, on which a Trainer then steps as quickly as on a vehicle's own."""
        store = self.features if self._trains_on_features else None
        key, data = self._public(on_validation)
        self.task.start_training()
        with self._front_skipped(self._trains_on_features):
            yield store.of(key, data) if store else data

    def _public(self, on_validation: bool) -> tuple[str, Examples]:
        task = self.task
        return (
            (VALIDATION, task.validation)
            if on_validation and task.validation
            else (TEST, task.test)
        )

    def _relative_cost(self) -> float:
        """Return what a record costs in a step, in samples of LeNet.

        A vehicle computes a record's features when it gets the record, so no step pays for them.
        """
        task, store = self.task, self.features
        if self.config.fleet.flops == "forward":
            return cost.relative_to_lenet(self.model, task.trial_data)
        inputs, targets = task.trial_batch()
        task.start_training()
        skips = self._trains_on_features
        with (
            blamed("The model cannot be trained on the test set"),
            preserved(task.loss),
            self._front_skipped(skips),
        ):
            if store and skips and (features := store.front.features(inputs)):
                inputs = front.Featured(inputs, tuple(features))
            return cost.training_relative_to_lenet(
                self.model, lambda: task.loss(self.model(inputs), targets), TRIAL_RECORDS
            )

    def _release_counts(self, released: Floats | None) -> None:
        """All that the server learns of a vehicle's labels and size is one noised histogram."""
        privacy, declared = self.config.privacy, self.config.fleet.declared_examples
        counts = self.task.label_counts
        if counts is None and not declared:
            counts = np.array([[len(data)] for data in self.data])
        if released is None and counts is not None:
            noise = SecureNoise().normal(counts.size).reshape(counts.shape)
            released = counts + histogram_noise(privacy.epsilon, privacy.delta) * noise
        self.noised_counts = released
        if released is not None and not declared:
            # One vehicle's noised size can be far off, so all declare the mean.
            self._declare(released.sum(axis=1).mean())

    def _declare(self, examples: float) -> None:
        self.config = settings.load(
            self.config, {"fleet.declared-examples": max(1, round(examples))}
        )

    def digest(self) -> bytes:
        task = self.task
        parts = [*self.data, task.test, *([task.validation] if task.validation else [])]
        with self.frozen.shown():
            weights = digest_tensors(self.model.state_dict().values())
        return digest_data(parts) + weights + task.training_digest(self.device)

    def saved_state(self) -> dict[str, torch.Tensor]:
        with self.frozen.shown():
            return original_state(self.model)

    def epoch_steps(self, examples: Any) -> Any:
        """Return the steps of an epoch, for one size of data or for an array of them."""
        if self.config.privacy.enabled:  # one sample rate for all, and so one calibration
            examples = np.full_like(examples, self._mean_examples)
        return np.maximum(-(-examples // self.config.train.batch_size), 1)

    @cached_property
    def _mean_examples(self) -> int:
        return round(float(self.examples.mean()))

    def work_for(self, examples: Ints) -> tuple[Ints, Floats]:
        fleet, epoch_steps = self.config.fleet, self.epoch_steps(examples)
        slowdown = fleet.private_slowdown if self.config.privacy.enabled else 1.0
        samples = examples / epoch_steps * self.relative_cost * slowdown
        return self.config.train.epochs * epoch_steps, samples + fleet.step_ms / fleet.sample_ms

    def data_of(self, context: Context) -> Examples:
        """Return a vehicle's records, with those that it has collected since round 1."""
        data = self.data[int(context.node_config["partition-id"])]
        if self.collection and COLLECTED in context.state:
            added = self.collection.unpack(context.state[COLLECTED]["records"])  # type: ignore[arg-type]
            return join([data, added]) if data else added
        return data

    def full_steps_of(self, context: Context) -> int:
        return int(self.config.train.epochs * self.epoch_steps(len(self.data_of(context))))

    def _budget(self) -> Budget:
        config, privacy = self.config, self.config.privacy
        fair = fair_updates(config.rounds, config.round.vehicles, config.fleet.size)
        steps = (privacy.turns or fair) * int(self.full_steps[0])
        rate = 1 / int(self.epoch_steps(self.examples[0]))
        has_histogram = bool(self.task.classes) or self.noised_counts is not None
        return Budget.calibrate(privacy.epsilon, privacy.delta, rate, steps, has_histogram)

    def _quality(self) -> Floats:
        counts = self.task.label_counts
        if counts is None:
            return np.ones(len(self.data))
        if not self.budget:
            return evenness(counts)
        if self.noised_counts is not None:
            return evenness(np.maximum(self.noised_counts, 0))
        noises = map(SeededNoise, map(self.histogram_stream, range(len(counts))))
        pairs = zip(counts, noises, strict=True)
        return evenness(
            np.array([noisy_histogram(row, self.budget, noise) for row, noise in pairs])
        )

    def evaluate(self, on_validation: bool) -> dict[str, float]:
        return self._scores(*self._public(on_validation))

    def _scores(self, key: str, data: Examples) -> dict[str, float]:
        self.model.eval()
        with self._front_skipped():
            return self.task.evaluate(
                self.features.of(key, data) if self.features else data, self.device
            )

    def noise_deviation(self, budget: Budget, by_examples: bool) -> float:
        # Weighed by size, every vehicle's noise is as large as the largest one's.
        examples = int(
            self.examples.max() if by_examples else self.examples[self.examples > 0].min()
        )
        step = self.config.train.learning_rate / (1 - self.config.train.momentum)
        noise = budget.noise * self.config.privacy.clip / (budget.sample_rate * examples)
        return step * noise * math.sqrt(self.full_steps[0])

    def protect(self, message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        return privacy_guard_mod(message, context, call_next)

    def train(self, message: Message, context: Context, random: np.random.Generator) -> RecordDict:
        vehicle, assignment = int(context.node_config["partition-id"]), Assignment.of(message)
        epoch_steps = int(self.epoch_steps(len(data := self.data_of(context))))
        steps = min(assignment.steps, self.config.train.epochs * epoch_steps)
        stored, drawn = context.state.get(TRAINER_STATE), data
        if self.features and self._trains_on_features:
            drawn = self.features.of(vehicle, data, repeatable=is_simulated(context))
        trainer = (self.plugins.trainer if self.plugins else Trainer)(
            *(self, drawn, steps, random),
            vehicle=vehicle,
            received=message.content,
            state=from_record(stored) if stored else {},
            told=config_of(message),
        )
        ledger, asked = self._ledger(context), self.config.privacy
        with self._logits_adjusted(vehicle, data, ledger):
            if ledger:
                account = ledger.account()
                cap = account.steps_within(asked.epsilon, asked.delta)
                known = random if is_simulated(context) and not self.has_secret_noise else None
                with self._front_skipped(self._trains_on_features):
                    steps = trainer.train_privately(ledger, cap, known, assignment.train_s)
                examples = account.examples
            else:
                with (
                    self.frozen.shown(),
                    self.frozen.guarded(),
                    self._front_skipped(self._trains_on_features),
                ):
                    trainer.train()
                share = min(steps / epoch_steps, 1) if self.config.train.count_seen else 1
                examples = math.ceil(share * len(data))
        if trainer.state or stored:
            context.state[TRAINER_STATE] = to_record(trainer.state)
        metrics = {records.EXAMPLES: examples, records.STEPS: steps} | trainer.metrics
        if HeterogeneityMeasure.from_config(config_of(message)):
            metrics |= self._dhm_terms(vehicle, data, ledger)
        return RecordDict({records.METRICS: MetricRecord(metrics), **trainer.reply})

    def _ledger(self, context: Context) -> Ledger | None:
        """Return the ledger that pays for a private update. A real node makes no other kind."""
        asked, simulated = self.config.privacy, is_simulated(context)
        if simulated and not asked.enabled:
            return None
        ledger = Ledger(vault_of(context, or_state=simulated))
        budget = ledger.account().budget
        if not asked.enabled or asked.epsilon > budget.epsilon or asked.delta > budget.delta:
            raise RefusedError("the run asks for less privacy than the node's ledger allows")
        return ledger

    @property
    def can_adjust_logits(self) -> bool:
        return bool(self.task.classes) and self.task.loss is torch.nn.functional.cross_entropy

    def _logits_adjusted(
        self, vehicle: int, data: Examples, ledger: Ledger | None
    ) -> AbstractContextManager[Any]:
        """Add the vehicle's label prior to the logits, so it is not learned (Menon et al. 2021)."""
        strength, task = self.config.train.logit_adjustment, self.task
        if not (strength and self.can_adjust_logits):
            return nullcontext()
        skew = log_prior(self._own_counts(vehicle, data, ledger)) - log_prior(task.public_counts)
        offsets = torch.tensor(strength * skew, dtype=torch.float32, device=self.device)
        return self.model.register_forward_hook(lambda _, __, logits: logits + offsets)

    def _own_counts(self, vehicle: int, data: Examples, ledger: Ledger | None) -> Floats:
        """Return the vehicle's label counts, which under DP were noised and paid for once."""
        counts: Any = self.task.label_counts
        if ledger is None:
            has_grown = data is not self.data[vehicle]
            return np.asarray(self.task.labels_in(data) if has_grown else counts[vehicle], float)
        is_secret = ledger.vault.durable or self.has_secret_noise
        known = None if is_secret else self.histogram_stream(vehicle)
        return np.array(ledger.histogram(lambda: counts[vehicle], noise_for(ledger.vault, known)))

    def _dhm_terms(self, vehicle: int, data: Examples, ledger: Ledger | None) -> dict[str, Any]:
        """Return DHM's terms. They use noised counts and public data, and so cost no privacy."""
        task, terms = self.task, dict[str, Any]()
        if task.classes:
            terms[records.LABEL_COUNTS] = self._own_counts(vehicle, data, ledger).tolist()
        if task.validation and "accuracy" in task.metrics:
            rows = np.arange(min(len(task.validation), PERFORMANCE_EXAMPLES))
            scores = self._scores(PERFORMANCE, task.validation.subset(rows))
            terms[records.PERFORMANCE] = scores["accuracy"]
        return terms

    def histogram_stream(self, vehicle: int) -> np.random.Generator:
        """Return the stream of a seeded histogram's noise, which beacon and ledger share."""
        return stream(self.config.seed, "histogram", vehicle)


def _make_private(task: PreparedTask, config: Config) -> list[str]:
    """Convert the model for DP-SGD, choose how it is clipped, and return what was replaced."""
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # every process must choose alike
            task.start_training()
            # Stored runs counted their FLOPs on Opacus's layers, and their checkpoints hold those.
            converted = convert(task.model, opacus_layers=config.fleet.flops == "forward")
            task.frozen = frozen_layers(task.model)
            task.method = _choose_method(task, task.test)
    except Exception as error:
        cause = str(error) if isinstance(error, RefusedError) else describe(error)
        raise InputError(
            f"DP-SGD cannot train this task ({cause}). "
            "Change its model or its loss, or set privacy.enabled=false."
        ) from error
    return converted


def _choose_method(task: PreparedTask, public: Examples) -> "Method":
    from sojourn.privacy import verification  # Opacus takes a second to import

    choose = partial(verification.choose_method, task.model, task.loss)
    if task.collates:
        return choose(batches=public.batch, records=len(public))
    rows = np.linspace(0, len(public) - 1, verification.PUBLIC_ROWS).astype(np.int64)
    return choose(*public.batch(rows))


def _clips_features_alike(task: PreparedTask, store: FeatureStore) -> bool:
    """Tell whether DP-SGD's way of clipping also holds while the front is skipped."""
    if (whole := task.method) is None:
        return True
    public = store.of(TEST, task.test).subset(np.arange(min(len(task.test), BLOCK_RECORDS)))
    task.start_training()
    with suppress(Exception), seeded(CPU), store.front.skipped():
        method = _choose_method(task, public)
        return method.batched >= whole.batched and method.single_pass >= _is_single_pass(whole)
    return False


def _is_single_pass(method: "Method") -> bool:
    return method.batched and method.single_pass

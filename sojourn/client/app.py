"""The ClientApp: one vehicle's turn."""

from functools import partial
from typing import Any

from flwr.app import ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable

from sojourn import records
from sojourn.client import process, training
from sojourn.client.dhm import dhm_mod
from sojourn.client.guard import privacy_guard_mod
from sojourn.client.masking import SecureAggregationMod
from sojourn.client.multiplex import is_simulated, multiplex_mod
from sojourn.client.node import vault_of
from sojourn.client.trained import arrays_of
from sojourn.client.workload import Workload, workload_of
from sojourn.errors import RefusedError
from sojourn.fleet import Assignment, config_of
from sojourn.privacy.ledger import Ledger
from sojourn.privacy.noise import noise_for
from sojourn.seeds import stream
from sojourn.tasks.state import load_arrays, to_arrays
from sojourn.weighting import HeterogeneityMeasure

PERFORMANCE_EXAMPLES = 250


def protection_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """A simulated vehicle is protected as the run says. A real one always is."""
    simulated = is_simulated(context)
    if not simulated or context.run_config["privacy.enabled"]:
        call_next = partial(privacy_guard_mod, call_next=call_next)
    if not simulated or context.run_config["secure-aggregation.enabled"]:
        call_next = partial(SecureAggregationMod(simulated=simulated), call_next=call_next)
    return call_next(message, context)


app = ClientApp(mods=[multiplex_mod, protection_mod, dhm_mod])


@app.train()
def train(message: Message, context: Context) -> Message:
    workload, vehicle = workload_of(context.run_config), int(context.node_config["partition-id"])
    config, simulated = workload.config, is_simulated(context)
    random = stream(config.seed, "training", vehicle, _next_turn(context))
    process.prepare(workload.device, int(random.integers(2**32)))
    load_arrays(workload.model, arrays_of(message))
    steps = min(Assignment.of(message).steps, int(workload.full_steps[vehicle]))
    turn = training.Turn(workload, vehicle, config_of(message).get(records.PROXIMAL_MU, 0.0))

    ledger, metrics = None, dict[str, Any]()
    if config.privacy.enabled or not simulated:
        ledger = Ledger(vault_of(context, or_state=simulated))
        account, asked = ledger.account(), config.privacy
        budget = account.budget
        if not asked.enabled or asked.epsilon > budget.epsilon or asked.delta > budget.delta:
            raise RefusedError("the run asks for less privacy than the node's ledger allows")
        cap = budget.steps_within(asked.epsilon, asked.delta)
        steps = turn.train_privately(steps, ledger, cap, random if simulated else None)
        metrics[records.EXAMPLES] = account.examples
    else:
        metrics[records.LOSS] = turn.train(steps, random)
        metrics[records.EXAMPLES] = len(workload.data[vehicle])
    metrics[records.STEPS] = steps
    if HeterogeneityMeasure.from_config(config_of(message)):
        metrics |= _dhm_terms(workload, vehicle, ledger)
    content = {records.ARRAYS: to_arrays(workload.model), records.METRICS: MetricRecord(metrics)}
    return Message(RecordDict(content), reply_to=message)  # type: ignore[arg-type]


def _dhm_terms(workload: Workload, vehicle: int, ledger: Ledger | None) -> dict[str, Any]:
    """From a noised histogram and public data, so that the score costs no more privacy."""
    task, terms = workload.task, dict[str, Any]()
    if (counts := task.label_counts) is not None and ledger:
        seeded = None if ledger.vault.durable else workload.histogram_stream(vehicle)
        noise = noise_for(ledger.vault, seeded)
        terms[records.LABEL_COUNTS] = ledger.histogram(lambda: counts[vehicle], noise)
    elif counts is not None:
        terms[records.LABEL_COUNTS] = counts[vehicle].tolist()
    if task.validation and "accuracy" in task.metrics:
        scores = task.evaluate(task.validation, workload.device, most=PERFORMANCE_EXAMPLES)
        terms[records.PERFORMANCE] = scores["accuracy"]
    return terms


def _next_turn(context: Context) -> int:
    turns = context.state.get("turns")
    turn = 1 + (int(str(turns["count"])) if turns else 0)
    context.state["turns"] = ConfigRecord({"count": turn})
    return turn

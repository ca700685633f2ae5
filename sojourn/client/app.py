"""The ClientApp: one vehicle's turn."""

from typing import Any

from flwr.app import ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from sojourn import records
from sojourn.client import process, training
from sojourn.client.dhm import dhm_mod
from sojourn.client.multiplex import multiplex_mod
from sojourn.client.trained import arrays_of
from sojourn.client.workload import Workload, workload_of
from sojourn.fleet import Assignment, config_of
from sojourn.seeds import stream
from sojourn.tasks.state import load_arrays, to_arrays
from sojourn.weighting import HeterogeneityMeasure

app = ClientApp(mods=[multiplex_mod, dhm_mod])

PERFORMANCE_EXAMPLES = 250


@app.train()
def train(message: Message, context: Context) -> Message:
    workload, vehicle = workload_of(context.run_config), int(context.node_config["partition-id"])
    random = stream(workload.config.seed, "training", vehicle, _next_turn(context))
    process.prepare(workload.device, int(random.integers(2**32)))
    steps = min(Assignment.of(message).steps, int(workload.full_steps[vehicle]))
    proximal_mu = config_of(message).get(records.PROXIMAL_MU, 0.0)

    load_arrays(workload.model, arrays_of(message))
    loss = training.train(workload, vehicle, steps, random, proximal_mu)

    metrics = MetricRecord(
        {
            records.EXAMPLES: int(workload.examples[vehicle]),
            records.STEPS: steps,
            "train_loss": loss,
        }
    )
    if HeterogeneityMeasure.from_config(config_of(message)):
        metrics.update(_dhm_terms(workload, vehicle))
    content = RecordDict({records.ARRAYS: to_arrays(workload.model), records.METRICS: metrics})
    return Message(content, reply_to=message)


def _dhm_terms(workload: Workload, vehicle: int) -> dict[str, Any]:
    task, terms = workload.task, dict[str, Any]()
    if task.label_counts is not None:
        terms[records.LABEL_COUNTS] = task.label_counts[vehicle].tolist()
    if task.validation and "accuracy" in task.metrics:
        scores = task.evaluate(task.validation, workload.device, most=PERFORMANCE_EXAMPLES)
        terms[records.PERFORMANCE] = scores["accuracy"]
    return terms


def _next_turn(context: Context) -> int:
    turns = context.state.config_records.get("turns")
    turn = 1 + (int(str(turns["count"])) if turns else 0)
    context.state["turns"] = ConfigRecord({"count": turn})
    return turn

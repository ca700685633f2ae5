"""CPU seconds of one masked round, over all parties: ours beside Flower's SecAgg+.

All parties run in this process, nobody drops out, and training takes no time. SecAgg+ gets a
sparse graph of about 2·log2(n) neighbours, far cheaper than the complete one. Each figure
is the median of three interleaved runs.
"""

import copy
import logging
import math
import time
from collections.abc import Iterable

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg as LegacyFedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow

from sojourn.client import SecureAggregationMod
from sojourn.client.mods.privacy import state_vault
from sojourn.privacy import keys
from sojourn.privacy.vault import MemoryVault
from sojourn.protocol.flower_internals import LocalGrid, set_message_id
from sojourn.strategies import FedAvg, SecureAggregation


class InProcess(LocalGrid):
    def __init__(self, app: ClientApp, nodes: int) -> None:
        super().__init__()
        self.app, self.replies, self.count = app, {}, 0
        self.contexts = {
            node: Context(0, node, {}, RecordDict(), {}) for node in range(2, nodes + 2)
        }

    def get_node_ids(self) -> list[int]:
        return list(self.contexts)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        ids = []
        for message in messages:
            self.count += 1
            ids.append(str(self.count))
            set_message_id(message, ids[-1])
            context = self.contexts[message.metadata.dst_node_id]
            self.replies[ids[-1]] = self.app(copy.deepcopy(message), context)
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return [self.replies.pop(message_id) for message_id in message_ids]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        return self.pull_messages(self.push_messages(messages))


def sojourn(update: np.ndarray, clients: int) -> tuple[float, np.ndarray]:
    app = ClientApp(mods=[SecureAggregationMod(simulated=True)])

    @app.train()
    def train(message: Message, context: Context) -> Message:
        metrics = MetricRecord({"num-examples": 600})
        content = RecordDict({"arrays": ArrayRecord([update]), "metrics": metrics})
        return Message(content, reply_to=message)

    grid, authority = InProcess(app, clients + 2), keys.Authority(MemoryVault())
    vaults = [state_vault(context.state) for context in grid.contexts.values()]
    for vault in vaults:
        keys.pin(vault, authority.public_key, authority.certify(keys.vehicle_key(vault)))
    roster = authority.sign_roster([keys.helper_key(vault) for vault in vaults[:2]])
    began_s = time.process_time()
    strategy = SecureAggregation(FedAvg(), roster, max_weight=1000)
    arrays, _ = strategy.train_round(1, ArrayRecord([np.zeros_like(update)]), ConfigRecord(), grid)
    return time.process_time() - began_s, arrays["0"].numpy()


def secagg_plus(update: np.ndarray, clients: int) -> tuple[float, np.ndarray]:
    class Client(NumPyClient):
        def fit(self, parameters: list, config: dict) -> tuple[list, int, dict]:
            return [update], 600, {}

    app = ClientApp(client_fn=lambda context: Client().to_client(), mods=[secaggplus_mod])
    strategy = LegacyFedAvg(
        fraction_evaluate=0,
        min_available_clients=clients,
        initial_parameters=ndarrays_to_parameters([np.zeros_like(update)]),
    )
    context = LegacyContext(Context(0, 1, {}, RecordDict(), {}), ServerConfig(1), strategy)
    shares = 2 * math.floor(math.log2(clients)) + 1
    workflow = DefaultWorkflow(SecAggPlusWorkflow(shares, shares // 2 + 1))
    began_s = time.process_time()
    workflow(InProcess(app, clients), context)
    took_s = time.process_time() - began_s
    return took_s, context.state.array_records["parameters"].to_numpy_ndarrays()[0]


def main() -> None:
    logging.getLogger("flwr").setLevel(logging.ERROR)
    print("| Weights | Clients | Sojourn, s | SecAgg+, s | Share | Sojourn, ms a client |")
    print("|---|---|---|---|---|---|")
    for size in (61_706, 1_663_370):
        update = np.random.default_rng(0).normal(0, 0.1, size).astype(np.float32)
        for clients in (20, 100):
            runs = [[f(update, clients) for f in (sojourn, secagg_plus)] for _ in range(3)]
            if max(np.abs(mean - update).max() for run in runs for _, mean in run) > 1e-3:
                raise SystemExit("A masked mean is wrong.")
            ours_s, theirs_s = np.median([[took_s for took_s, _ in run] for run in runs], axis=0)
            cells = (ours_s, theirs_s, ours_s / theirs_s, 1000 * ours_s / clients)
            print(f"| {size:,} | {clients} | " + " | ".join(f"{c:.3f}" for c in cells) + " |")


if __name__ == "__main__":
    main()

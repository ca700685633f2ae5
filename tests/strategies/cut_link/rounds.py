"""Rounds on two real nodes. Files in a folder steer the relay that one of them is behind."""

import json
import time
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

client = ClientApp()
server = ServerApp()


@client.train()
def train(message, context):
    if not context.node_config["relayed"]:
        while Path(context.run_config["folder"], "armed").exists():
            time.sleep(0.1)  # so that this reply comes after the one that is cut
    (weights,) = message.content["arrays"].to_numpy_ndarrays()
    arrays = ArrayRecord([weights + (3 if context.node_config["relayed"] else 1)])
    content = RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": 1})})
    return Message(content, reply_to=message)


@server.main()
def main(grid, context):
    from sojourn.config import settings
    from sojourn.deploy.live_fleet import LiveFleet, Members
    from sojourn.scheduler import Chosen, Random
    from sojourn.strategies import FedAvg

    folder, rounds = Path(context.run_config["folder"]), []

    def play(name, strategy, grid, deadline_s=120, close_at=None, scheduler=None):
        strategy.deadline_s, strategy.close_at = deadline_s, close_at
        strategy.selector.scheduler = scheduler or Random()
        zeros = ArrayRecord([np.zeros(100_000)])
        arrays, _ = strategy.train_round(len(rounds) + 1, zeros, ConfigRecord(), grid)
        took_s = strategy.dispatcher.fleet.now() - strategy.round.start_s
        change = arrays and float(arrays.to_numpy_ndarrays()[0].mean())
        rounds.append((name, change, (folder / "silent").exists(), took_s))

    def cut(name, strategy, grid):
        (folder / "armed").touch()
        play(f"{name}: closes on the other reply", strategy, grid, close_at=1)
        play(f"{name}: closes at its deadline", strategy, grid, 1, None, Chosen(lambda *_: []))

    strategy = FedAvg(cohort=2)
    cut("stock", strategy, grid)
    (folder / "silent").unlink()
    play("stock: the link is back", strategy, grid)

    (folder / "nodes.json").write_text(json.dumps(list(grid.get_node_ids())))
    members = Members(grid, context.run_config["desk"], message_life_s=135)
    cut("deployed", FedAvg(cohort=2), LiveFleet(members, settings.load({})))
    (folder / "rounds.json").write_text(json.dumps(rounds))

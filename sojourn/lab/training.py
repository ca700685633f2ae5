"""A training job: its sizes, and the folder of curves and checkpoints that it writes."""

import csv
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from sojourn.client.workload import device_of
from sojourn.config import Config, settings
from sojourn.lab.actor_critic import Recipe, Trainer
from sojourn.lab.predictor_training import train_predictor
from sojourn.scheduler.policies.learned import save_actor
from sojourn.scheduler.policies.networks import EncoderName, Shape
from sojourn.server.folder import check_free

POLICY, LATEST, PREDICTOR = "policy.safetensors", "latest.safetensors", "predictor.safetensors"
IMITATION_SHARE = 0.6


def train(
    config: Config, out: Path, encoder: EncoderName, paper: bool, episodes: int, predictor: bool
) -> Iterator[dict[str, Any]]:
    """Yield each row of `curves.csv`. POLICY is the best checkpoint so far, LATEST the last."""
    check_free(str(out))
    out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)  # these networks are too small to share out, and it keeps seeds exact
    if predictor:
        train_predictor(config, out / PREDICTOR, roads=max(2, episodes // 4), steps=25 * episodes)
        config = settings.load(config, {"scheduler.predictor-weights": out / PREDICTOR})
    sizes = ((4, 256), (3, 128)) if paper else ((2, 64), (1, 64))
    imitation = round(IMITATION_SHARE * episodes)
    actor, critic = (Shape(encoder, *size) for size in sizes)
    recipe = Recipe(
        actor, critic, imitation, episodes - imitation, actor_rate=3e-4 if paper else 2e-3
    )
    trainer = Trainer(config, recipe, device_of(config.device))
    with (out / "curves.csv").open("w", newline="", encoding="utf-8", buffering=1) as file:
        writer = csv.writer(file)
        for row in trainer.episodes():
            if row["episode"] == 1:
                writer.writerow(row)
            writer.writerow(row.values())
            save_actor(trainer.actor, out / LATEST)
            if row["trial"] is not None:
                save_actor(trainer.best, out / POLICY)
            yield row

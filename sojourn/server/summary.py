"""How a run ended, as data and in words."""

from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

STOP_REASONS = {
    "completed": "all rounds were run",
    "traffic-ended": "the traffic ended",
    "too-few-vehicles": "too few vehicles came into coverage",
    "early-stopping": "the validation loss stopped falling",
    "privacy-budget": "the fleet's privacy budget is spent",
    "interrupted": "it was interrupted",
    "error": "of an error",
}


@dataclass(frozen=True)
class Summary:
    folder: Path
    rounds: int
    accuracy: float | None
    loss: float | None
    metrics: dict[str, float | None]
    virtual_s: float
    wall_s: float
    scheduled: int
    delivered: int
    outcomes: dict[str, int]
    epsilon: float | None
    scheduler_fallbacks: list[int]  # the rounds in which greedy stood in for a service
    stop_reason: str

    def to_json(self) -> dict[str, Any]:
        fields = asdict(self)
        del fields["folder"]
        packages = ("sojourn", "flwr", "torch", "numpy", "eclipse-sumo")
        return fields | {
            "seeded_noise": self.epsilon is not None,
            "versions": {name: version(name) for name in packages},
        }

    def describe(self) -> str:
        lost = ", ".join(f"{n} {name}" for name, n in self.outcomes.items() if name != "delivered")
        lines = [
            f"Stopped after {self.rounds} rounds, because {STOP_REASONS[self.stop_reason]}.",
            f"Time       {self.virtual_s:.0f} s on the road, {self.wall_s:.1f} s here",
            f"Delivered  {self.delivered} of {self.scheduled}" + (f" ({lost})" if lost else ""),
        ]
        if self.accuracy is not None:
            lines.append(f"Accuracy   {self.accuracy:.1%}")
        else:
            scores = {"Loss": self.loss, **self.metrics}
            lines += [
                f"{name:10} {value:.4g}" for name, value in scores.items() if value is not None
            ]
        if self.scheduler_fallbacks:
            lines.append(f"Scheduler  greedy stood in for {len(self.scheduler_fallbacks)} rounds")
        if self.epsilon is not None:
            lines.append(
                f"Privacy    ε ≤ {self.epsilon:.2f} for every vehicle (seeded, simulated noise)"
            )
        return "\n".join([*lines, f"Results    {self.folder}"])

"""How a run ended, as data and in words."""

import json
from dataclasses import asdict, dataclass, field, fields
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, Self

from sojourn.errors import InputError, RunFailedError
from sojourn.privacy.budget import describe_guarantee
from sojourn.server.folder import SUMMARY

# Less than this is what chance gives a model that has learned nothing.
MIN_LOSS_FALL, MIN_ACCURACY_GAIN = 0.005, 0.05
STOP_REASONS = {
    "completed": "all rounds were run",
    "time-limit": "its virtual time was up",
    "diverged": "the training diverged",
    "traffic-ended": "the traffic ended",
    "too-few-vehicles": "too few vehicles came into coverage",
    "early-stopping": "the validation loss stopped falling",
    "privacy-budget": "the fleet's privacy budget is spent",
    "interrupted": "it was interrupted",
    "app-ended": "the wrapped app ended",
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
    budget: dict[str, Any] | None
    last_failure: str
    scheduler_fallbacks: list[int]  # the rounds in which greedy stood in for a service
    stop_reason: str
    seeded_noise: bool
    privacy_unit: str = "record"
    first_scores: dict[str, float | None] = field(default_factory=dict)  # of the untrained model
    applied: dict[str, float] = field(default_factory=dict)  # defaults that its rule overrides
    divergence: str = ""  # the evidence for it
    learning_rate: float | None = None  # if a search chose it

    @classmethod
    def of_finished(cls, folder: Path) -> Self | None:
        """Read the folder's summary, or return None if its run has something left to do."""
        if not (folder / SUMMARY).is_file():
            return None
        try:
            stored = json.loads((folder / SUMMARY).read_bytes())
            summary = cls(
                folder, **{f.name: stored[f.name] for f in fields(cls) if f.name in stored}
            )
        except (ValueError, TypeError):
            raise InputError(
                f"{folder / SUMMARY} is damaged. Restore it, or delete it and resume the run."
            ) from None
        return None if summary.stop_reason == "interrupted" else summary

    def checked(self) -> Self:
        """Raise, with the likely cause, if the run diverged or nothing was delivered."""
        if self.stop_reason == "diverged":
            raise RunFailedError(
                f"The training diverged by round {self.rounds}: {self.divergence}. Try a lower "
                f"learning rate, less momentum or standardised data. See {self.folder}"
            )
        if self.delivered or self.stop_reason == "interrupted":
            return self
        if self.last_failure:
            cause = f"The last failure was {self.last_failure}"
        elif "below-cohort" in self.outcomes:
            cause = "No round got as many updates as secure-aggregation.min-cohort"
        elif self.scheduled:
            cause = f"All were lost: {self._losses()}"
        elif self.stop_reason not in ("completed", "time-limit"):
            cause = f"Nobody was scheduled before {STOP_REASONS[self.stop_reason]}"
        else:
            cause = (
                "No vehicle could do its steps before it left or the round closed. "
                "Try a longer round.deadline, a wider roadside.radius-m or a smaller model"
            )
        raise RunFailedError(f"No update was delivered. {cause}. See {self.folder}")

    def _losses(self) -> str:
        return ", ".join(f"{n} {name}" for name, n in self.outcomes.items() if name != "delivered")

    def to_json(self) -> dict[str, Any]:
        stored = asdict(self)
        del stored["folder"]
        packages = ("sojourn", "flwr", "torch", "numpy", "eclipse-sumo")
        return stored | {
            **{name: value for name, value in self.metrics.items() if name == "reward"},
            "versions": {name: d.version for name in packages for d in distributions(name=name)},
        }

    def describe(self) -> str:
        lost = self._losses()
        lines = [
            f"Stopped after {self.rounds} rounds, because {STOP_REASONS[self.stop_reason]}.",
            f"Time       {self.virtual_s:.0f} s on the road, {self.wall_s:.1f} s here",
            f"Delivered  {self.delivered} of {self.scheduled}" + (f" ({lost})" if lost else ""),
        ]
        if self.accuracy is not None:
            lines.append(f"Accuracy   {self.accuracy:.1%}")
        else:
            scores = (
                self.metrics if "reward" in self.metrics else {"Loss": self.loss, **self.metrics}
            )
            lines += [
                f"{name:10} {value:.4g}" for name, value in scores.items() if value is not None
            ]
        if self.scheduler_fallbacks:
            lines.append(f"Scheduler  greedy stood in for {len(self.scheduler_fallbacks)} rounds")
        if self.epsilon is not None:
            lines.append(f"Privacy    {self.guarantee()}")
        if self.stop_reason == "interrupted":
            lines.append(f"Go on with sojourn run --resume --out {self.folder}")
        lines.append(f"Results    {self.folder}")
        if not self.has_improved():
            first = self.first_scores["loss"]
            lines.append(
                f"The model ended no better than it began: its loss went from {first:.4g} to "
                f"{self.loss:.4g}."
            )
        return "\n".join(lines)

    def guarantee(self) -> str:
        """Say in words what differential privacy promises for the model."""
        if self.epsilon is None or self.budget is None:
            return "none: it was trained without differential privacy"
        bound = describe_guarantee(self.epsilon, self.budget["delta"], self.privacy_unit)
        if self.seeded_noise:
            return f"simulated only: {bound}, but the noise is seeded and protects nothing"
        return bound

    def has_improved(self) -> bool:
        """Return False only if neither the loss nor the accuracy is better than at the start."""
        first_loss, first_accuracy = map(self.first_scores.get, ("loss", "accuracy"))
        if first_loss is None or self.loss is None:
            return True
        gain = (self.accuracy or 0) - (first_accuracy or 0)
        return first_loss - self.loss > MIN_LOSS_FALL * abs(first_loss) or gain > MIN_ACCURACY_GAIN

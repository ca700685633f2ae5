"""The ServerApp's main function, for `flwr run`."""

from collections.abc import Mapping
from typing import Any

from flwr.app import Context
from flwr.serverapp import Grid

from sojourn import settings
from sojourn.server.run import Run
from sojourn.strategies.dispatcher import log


def main(grid: Grid, context: Context) -> None:
    summary = Run(settings.load(context.run_config)).execute(grid, _log_round)
    log.info("%s", summary.describe())


def _log_round(row: Mapping[str, Any]) -> None:
    log.info("%s", "  ".join(f"{name} {value:.4g}" for name, value in row.items()))

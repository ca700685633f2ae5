"""The ServerApp's main function, for `flwr run`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flwr.app import Context
from flwr.serverapp import Grid

from sojourn import settings
from sojourn.server.run import Run
from sojourn.strategies.dispatcher import log


def main(grid: Grid, context: Context, app_folder: Path) -> None:
    # The working directory is the SuperLink's, where another app's modules may lie.
    config = settings.load(settings.anchor_code(context.run_config, app_folder))
    summary = Run(config).execute(grid, _log_round)
    log.info("%s", summary.describe())


def _log_round(row: Mapping[str, Any]) -> None:
    log.info("%s", "  ".join(f"{name} {value:.4g}" for name, value in row.items()))

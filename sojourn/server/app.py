"""The ServerApp's main function, for `flwr run`."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flwr.app import Context
from flwr.serverapp import Grid

DESK_VARIABLE = "SOJOURN_DESK"  # its address; a ServerApp that has one runs on real nodes

log = logging.getLogger("flwr.sojourn")


def main(grid: Grid, context: Context, app_folder: Path) -> None:
    """Its imports wait until here, since a real node loads the app's entry for each message."""
    from sojourn import settings

    # The working directory is the SuperLink's, where another app's modules may lie.
    config = settings.load(settings.anchor_code(context.run_config, app_folder))
    if desk_url := os.environ.get(DESK_VARIABLE):
        from sojourn.server.deployed import run_deployed

        summary = run_deployed(config, grid, desk_url, _log_round)
    else:
        from sojourn.server.simulated import SimulatedRun

        summary = SimulatedRun(config).execute(grid, _log_round)
    log.info("%s", summary.describe())


def _log_round(row: Mapping[str, Any]) -> None:
    log.info("%s", "  ".join(f"{name} {value:.4g}" for name, value in row.items()))

"""The ServerApp's main function, for `flwr run`."""

import logging
import os
import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flwr.app import Context
from flwr.serverapp import Grid

REGISTRY_VARIABLE = "SOJOURN_DESK"  # its address; a ServerApp that has one runs on real nodes
# The two packages that provide a fleet build on this one, so they are named and not imported.
IN_SIMULATION = "sojourn.simulation.run:SimulatedRun"
ON_REAL_NODES = "sojourn.deploy.run:run_deployed"

log = logging.getLogger("flwr.sojourn")


def main(grid: Grid, context: Context, app_folder: Path) -> None:
    """Run the app. It imports late, since a real node loads this module for each message."""
    from sojourn.config import settings

    # The working directory is the SuperLink's, where another app's modules may lie.
    config = settings.load(settings.anchor_code(context.run_config, app_folder))
    if registry_url := os.environ.get(REGISTRY_VARIABLE):
        summary = pkgutil.resolve_name(ON_REAL_NODES)(config, grid, registry_url, _log_round)
    else:
        summary = pkgutil.resolve_name(IN_SIMULATION)(config).execute(grid, _log_round)
    log.info("%s", summary.describe())


def _log_round(row: Mapping[str, Any]) -> None:
    log.info("%s", "  ".join(f"{name} {value:.4g}" for name, value in row.items()))

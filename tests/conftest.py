import os

import pytest
from hypothesis import settings

# Set before Flower or Ray is imported: both call out by default.
os.environ.update(
    FLWR_TELEMETRY_ENABLED="0",
    FLWR_DISABLE_UPDATE_CHECK="1",
    FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION="1",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # makes Ray bind to loopback
    OMP_NUM_THREADS="1",  # the tests already run side by side
)

from sojourn.protocol.flower_internals import ensure_task_identity

ensure_task_identity()
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """An empty cache, and the file that keeps Ray from asking the clouds who hosts it."""
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(HOME=str(home), XDG_CACHE_HOME=str(home / ".cache"))

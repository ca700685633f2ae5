"""The GPUs of Ray's workers.

Flower asks Ray for no GPU unless its command line says so, and an app cannot ask for one. Ray then
hides all GPUs from the workers, by a variable that CUDA reads once, when it is first used.
"""

import os
import sys

KEY = "on-gpu"  # beside the run's settings
_VISIBLE = "CUDA_VISIBLE_DEVICES"


def reveal() -> None:
    """Show a worker that Ray gave no GPU those that its machine was started with."""
    ray = sys.modules.get("ray")
    if os.environ.get(_VISIBLE) != "" or ray is None or not ray.is_initialized():
        return
    allowed = ray.get_runtime_context().worker.original_visible_accelerator_ids.get("GPU")
    if allowed is None:
        del os.environ[_VISIBLE]
    else:
        os.environ[_VISIBLE] = ",".join(allowed)

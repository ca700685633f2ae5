"""Wall seconds of each feature through each interface, on a small and a large input.

The scheduler's service is timed in `scheduler.py`, and `flwr run` in `round_time.py`.
"""

import shlex
import subprocess
import tempfile
import time

OPEN = "--set privacy.enabled=false --set secure-aggregation.enabled=false"
PLAIN = "{'privacy.enabled': False, 'secure-aggregation.enabled': False, 'out': 'python'}"
COMMANDS = [
    "sojourn --help",
    "sojourn new app",
    "sojourn traffic highway --set seed=71",
    "sojourn traffic grid --set seed=71 --set traffic.density=25",
    "sojourn run --set seed=71 --out default",
    "sojourn run --set seed=71 --set task.name=fashion-mnist --out full",
    f"sojourn run --set seed=71 {OPEN} --out plain",
    f'python -c "import sojourn; sojourn.simulate({PLAIN} | dict(seed=71))"',
    f"sojourn run --set seed=71 {OPEN} --set strategy.name=fedbuff --set rounds=60 --out async",
    "sojourn run app --out own",
    "sojourn report default",
    "sojourn report default full plain async --out several",
    "sojourn compare --vary strategy.name=avfl,fedavg --seeds 2 --set rounds=10 --out study",
]

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for command in COMMANDS:
            began_s = time.perf_counter()
            subprocess.run(shlex.split(command), cwd=folder, check=True, capture_output=True)
            print(f"| `{command}` | {time.perf_counter() - began_s:.1f} |", flush=True)

"""A registry and a SuperLink in this process, for a LiveFleet."""

import time

from sojourn.deploy import beacons
from sojourn.deploy.live_fleet import Members


def members(nodes, monkeypatch, helpers=(), roster=""):
    """Every node is heard, and every vehicle stands at the origin."""
    counts = dict.fromkeys(("examples", "full_steps", "steps_left", "lifetime_steps"), 10)
    fix = beacons.Fix(position=(0, 0))
    status = beacons.Status(fix=fix, step_s=0.01, quality=1, epsilon_spent=0, epsilon=8, **counts)

    def overview(_):
        heard = [
            beacons.Node(
                name=str(number),
                number=number,
                role="helper" if number in helpers else "vehicle",
                revoked=False,
                flower_id=number,
                online=True,
                heard_s=time.time(),
                status=None if number in helpers else status,
            )
            for number in nodes.get_node_ids()
        ]
        return beacons.Overview(
            time_s=time.time(), roster=roster, nodes=heard, run_folder="", run_state=""
        )

    monkeypatch.setattr(Members, "_fetch", overview)
    return Members(nodes, "http://127.0.0.1:1", 60)

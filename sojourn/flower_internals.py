"""Every name that we take from outside Flower's public API. Check these on an upgrade."""

from flwr.app import Array, Error, Message, RecordDict
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity


class LocalGrid(Grid):
    """The parts of the Grid interface that only Flower's runtime cares about."""

    def __init__(self, inner: Grid | None = None) -> None:
        ensure_task_identity()
        self._inner, self._run = inner, Run.create_empty(0)

    def set_run(self, run: Run) -> None:
        self._inner, self._run = None, run

    @property
    def run(self) -> Run:
        return self._inner.run if self._inner else self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)


def ensure_task_identity() -> None:
    """`Message()` needs the identity that Flower's own runtime sets."""
    if TaskIdentity._run_id is None:
        TaskIdentity.run_id, TaskIdentity.task_id = 0, 0
        TaskIdentity.node_id = SUPERLINK_NODE_ID


def set_message_id(message: Message, message_id: str) -> None:
    message.metadata.__dict__["_message_id"] = message_id


def error_reply(message: Message, reason: str) -> Message:
    return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)


def unchecked_array(
    dtype: str, shape: tuple[int, ...], data: bytes, stype: str = "numpy.ndarray"
) -> Array:
    """The constructor spends longer on its arguments than a small layer takes to copy."""
    array = Array.__new__(Array)
    vars(array).update(dtype=dtype, shape=shape, stype=stype, data=data, _is_dirty=True)
    return array


def is_on_ray(grid: Grid) -> bool:
    """Whether this is the Grid of Flower's simulation, whose ServerApp is Ray's driver."""
    return type(grid).__name__ == "InMemoryGrid"


def poll_often(grid: Grid) -> None:
    """Flower's simulation would look for replies only ten times a second."""
    vars(grid)["pull_interval"] = 0.002

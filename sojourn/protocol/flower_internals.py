"""Every name that we take from outside Flower's public API, and the releases that have it.

A name is chosen by Flower's version and never by trial, so one that has moved is an error.
"""

import contextlib
import re
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import TYPE_CHECKING, Any, NoReturn, cast

import flwr
import numpy as np
from flwr.app import Array, Context, Error, Message, RecordDict
from flwr.clientapp.typing import ClientAppCallable
from flwr.serverapp import Grid
from flwr.serverapp import strategy as flower

from sojourn.errors import InputError

if TYPE_CHECKING:
    from flwr.proto import message_pb2
    from flwr.supercore.run import Run

FLOWER = tuple(map(int, re.findall(r"\d+", flwr.__version__)[:2]))
MIN_FLOWER, MAX_FLOWER = (1, 22), (1, 42)
HTTP_GRID_SINCE = (1, 35)  # before it, a ServerApp reached its SuperLink by gRPC

FED_OPT = flower.FedAdam.__mro__[1]  # FedYogi's and FedAdagrad's parent too; it is not exported
# The private methods of Flower's averaging strategies that see replies, and the one that does not.
PRIVATE_AGGREGATION = ("_check_and_log_replies", "_compute_deltat_and_mt")
_PRIVATE_METHODS = {*PRIVATE_AGGREGATION, "_construct_messages"}
_RAY_GRID, _SUPERLINK_GRIDS = "InMemoryGrid", {"HttpGrid", "GrpcGrid"}

# Flower 1.22 has no public name for this.
Mod = Callable[[Message, Context, ClientAppCallable], Message]


def dotted(release: tuple[int, ...]) -> str:
    return ".".join(map(str, release))


def require_flower(oldest: tuple[int, int], feature: str) -> None:
    if oldest > FLOWER:
        _refuse(f"{feature} needs Flower {dotted(oldest)} or later")


def _refuse(problem: str) -> NoReturn:
    newest = dotted(MAX_FLOWER)
    raise InputError(
        f"{problem}. Flower {flwr.__version__} is installed, and Sojourn supports "
        f"{dotted(MIN_FLOWER)} to {newest}. Run: pip install 'flwr=={newest}.*'"
    )


def _changed(what: str) -> NoReturn:
    _refuse(f"Sojourn relies on a private part of Flower that has changed ({what})")


@contextlib.contextmanager
def _private_names() -> Iterator[None]:
    try:
        yield
    except (ImportError, AttributeError) as error:
        _changed(str(error))


class LocalGrid(Grid):
    """The parts of the Grid interface that only Flower's runtime cares about."""

    def __init__(self, inner: Grid | None = None) -> None:
        ensure_task_identity()
        with _private_names():
            home = import_module(
                "flwr.supercore.run" if FLOWER >= (1, 32) else "flwr.common.typing"
            )
            self._run: Run = home.Run.create_empty(0)
        self._inner = inner

    def set_run(self, run: "Run") -> None:
        self._inner, self._run = None, run

    @property
    def run(self) -> "Run":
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


@_private_names()
def ensure_task_identity() -> None:
    """From Flower 1.38 on, `Message()` needs the identity that Flower's own runtime sets."""
    if FLOWER < (1, 38):
        return
    from flwr.common.constant import SUPERLINK_NODE_ID
    from flwr.supercore.task_identity import TaskIdentity

    if TaskIdentity._run_id is None:
        TaskIdentity.run_id, TaskIdentity.task_id = 0, 0
        TaskIdentity.node_id = SUPERLINK_NODE_ID


def set_message_id(message: Message, message_id: str) -> None:
    message.metadata.__dict__["_message_id"] = message_id
    if message.metadata.message_id != message_id:
        _changed("Metadata._message_id")


def set_sender(message: Message, node_id: int) -> None:
    message.metadata.__dict__["_src_node_id"] = node_id
    if message.metadata.src_node_id != node_id:
        _changed("Metadata._src_node_id")


def message_state(message: Message) -> dict[str, Any]:
    """Return what a checkpoint keeps of a request."""
    about = message.metadata
    address = {"node": about.dst_node_id, "type": about.message_type, "id": about.message_id}
    return {"content": message.content} | address


def message_from_state(state: dict[str, Any]) -> Message:
    message = Message(state["content"], state["node"], state["type"])
    set_message_id(message, state["id"])
    return message


@_private_names()
def error_reply(message: Message, reason: str) -> Message:
    from flwr.common.constant import ErrorCode

    return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)


def unchecked_array(
    dtype: str, shape: tuple[int, ...], data: bytes, stype: str = "numpy.ndarray"
) -> Array:
    """Make an Array without its constructor, which takes longer than copying a small layer."""
    array = Array.__new__(Array)
    vars(array).update(dtype=dtype, shape=shape, stype=stype, data=data, _is_dirty=True)
    return array


@_private_names()
def content_to_bytes(content: RecordDict) -> bytes:
    from flwr.common.serde import recorddict_to_proto

    return bytes(recorddict_to_proto(content).SerializeToString())


@_private_names()
def content_from_bytes(data: bytes) -> RecordDict:
    from flwr.common.serde import recorddict_from_proto
    from flwr.proto.recorddict_pb2 import RecordDict as Proto

    return recorddict_from_proto(Proto.FromString(data))


def is_on_ray(grid: Grid) -> bool:
    """Whether this is the Grid of Flower's simulation, whose ServerApp is Ray's driver."""
    return _RAY_GRID in _class_names(grid)


def is_on_superlink(grid: object) -> bool:
    """Whether this is the Grid of a real SuperLink."""
    return not _SUPERLINK_GRIDS.isdisjoint(_class_names(grid))


def _class_names(grid: object) -> set[str]:
    """Flower's Grids are told apart by name, since importing their classes would take 0.4 s."""
    kinds = [kind for kind in type(grid).__mro__ if kind is not Grid]
    for kind in kinds:
        is_known = kind.__name__ in (_RAY_GRID, *_SUPERLINK_GRIDS, "Driver")
        if kind.__module__.startswith("flwr.") and not is_known:
            _changed(f"its Grid {kind.__name__} is unknown")
    return {kind.__name__ for kind in kinds}


def poll_often(grid: Grid) -> None:
    """Make Flower's simulation look for replies more often than ten times a second."""
    if "pull_interval" not in vars(grid):
        _changed("InMemoryGrid.pull_interval")
    vars(grid)["pull_interval"] = 0.002


@_private_names()
def nodes_by_registration(grid: Grid) -> list[int]:
    """Node ids are random, but a simulation registers its nodes in the order of their data."""
    if FLOWER >= (1, 38):
        return [node for _, node in sorted((n.registered_at, n.node_id) for n in grid.get_nodes())]
    connected = set(grid.get_node_ids())
    if not is_on_ray(grid):
        return sorted(connected)
    state = cast(Any, grid).state
    registered = state.nodes if FLOWER >= (1, 23) else state.node_ids
    return [node for node in list(registered) if node in connected]


def link_errors() -> tuple[type[Exception], ...]:
    """Return what a Grid raises when it cannot reach its SuperLink. A gRPC Grid retries itself."""
    if FLOWER < HTTP_GRID_SINCE:
        return (OSError,)
    import httpx

    return (httpx.HTTPError, OSError)


class Upload:
    """A reply that a SuperLink has announced, and whose parts may still be on their way to it."""

    def __init__(self, grid: Any, envelope: "message_pb2.Message", tree: "message_pb2.ObjectTree"):
        from flwr.common.serde_utils import metadata_from_proto
        from flwr.supercore.inflatable.inflatable_object import iterate_object_tree

        self._grid, self._metadata = grid, metadata_from_proto(envelope.metadata)
        self._caller = {"node": grid.node, "run_id": grid.run.run_id}
        self._id = tree.object_id
        self._parts = dict.fromkeys((part.object_id for part in iterate_object_tree(tree)), b"")

    @_private_names()
    def fetch(self) -> Message | None:
        """Fetch the parts that have come, and return the reply if that was all of them."""
        from flwr.proto import message_pb2
        from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents

        client = self._grid._runtime_client
        for part_id in [part_id for part_id, content in self._parts.items() if not content]:
            part = client.PullObject(
                message_pb2.PullObjectRequest(object_id=part_id, **self._caller)
            )
            if not part.object_found:
                return self._failure("The node did not finish its upload.")
            if not part.object_available:
                return None
            self._parts[part_id] = part.object_content
        with contextlib.suppress(*link_errors()):  # this only frees the SuperLink's copy
            client.ConfirmMessageReceived(
                message_pb2.ConfirmMessageReceivedRequest(
                    message_object_id=self._id, **self._caller
                )
            )
        try:
            reply = inflate_object_from_contents(self._id, self._parts)
        except Exception as error:  # whatever one node sends must not end the run
            return self._failure(f"The node's upload is not a message ({error!r}).")
        if not isinstance(reply, Message):
            return self._failure(f"The node's upload is not a message ({type(reply).__name__}).")
        set_message_id(reply, self._id)
        return reply

    def _failure(self, reason: str) -> Message:
        from flwr.app.message import make_message
        from flwr.common.constant import ErrorCode

        return make_message(self._metadata, error=Error(ErrorCode.MESSAGE_UNAVAILABLE, reason))


@_private_names()
def announced_uploads(grid: Any, message_ids: list[str]) -> dict[str, Upload]:
    """Return the replies that nodes have begun to send, by the id of the message they answer."""
    from flwr.proto.runtime_pb2 import PullAppMessagesRequest

    found = grid._runtime_client.PullMessages(PullAppMessagesRequest(message_ids=message_ids))
    return {
        envelope.metadata.reply_to_message_id: Upload(grid, envelope, tree)
        for envelope, tree in zip(found.messages_list, found.message_object_trees, strict=True)
    }


class Control:
    """A SuperLink's control API, without the second that each `flwr` command takes to start."""

    @_private_names()
    def __init__(self, address: str, certificate_file: str) -> None:
        require_flower(MAX_FLOWER, "A deployment")
        from flwr.cli.typing import SuperLinkConnection
        from flwr.cli.utils import init_http_client_from_connection
        from flwr.proto import control_pb2

        connection = SuperLinkConnection("fleet", address, certificate_file)
        self._client, self._proto = init_http_client_from_connection(connection), control_pb2

    def nodes(self) -> dict[bytes, tuple[int, bool]]:
        """Return each registered node's id and whether it is online, by its public key."""
        found = self._client.ListNodes(self._proto.ListNodesRequest()).nodes_info
        return {
            node.public_key: (node.node_id, node.status == "online")
            for node in found
            if node.status != "unregistered"
        }

    def register(self, public_key: bytes) -> int:
        request = self._proto.RegisterNodeRequest(public_key=public_key)
        return int(self._client.RegisterNode(request).node_id)

    def unregister(self, node_id: int) -> None:
        self._client.UnregisterNode(self._proto.UnregisterNodeRequest(node_id=node_id))

    def stop_runs(self) -> None:
        for run_id, run in self._client.ListRuns(self._proto.ListRunsRequest()).run_dict.items():
            if run.status.status != "finished":
                self._client.StopRun(self._proto.StopRunRequest(run_id=run_id))

    def last_failure(self) -> str:
        """Return why the latest run that has ended failed, or "" if it did not."""
        runs = self._client.ListRuns(self._proto.ListRunsRequest()).run_dict.values()
        ended = [run for run in runs if run.status.status == "finished"]
        last = max(ended, key=lambda run: run.pending_at, default=None)
        return str(last.status.details) if last and last.status.sub_status == "failed" else ""


def check_flower() -> None:
    """Raise if Flower is too old, or has changed in a way that would give wrong results quietly."""
    require_flower(MIN_FLOWER, "Sojourn")
    made = Array(np.zeros(1))
    if vars(unchecked_array(made.dtype, made.shape, made.data)) != vars(made):
        _changed("the fields of Array")
    optimisers = (flower.FedAdam, flower.FedYogi, flower.FedAdagrad)
    if any(kind.__mro__[1:3] != (FED_OPT, flower.FedAvg) for kind in optimisers):
        _changed("the parents of FedAdam, FedYogi and FedAdagrad")
    if not all(hasattr(kind(), "current_arrays") for kind in (flower.FedAdam, flower.FedAvgM)):
        _changed("current_arrays of FedAdam and FedAvgM")
    # A user's override of a method that we do not know would get past the check for masks.
    kinds = (*optimisers, flower.FedAvgM, flower.FedProx)
    methods = {name for kind in kinds for name in dir(kind) if callable(getattr(kind, name))}
    if odd := {name for name in methods if re.match("_[^_]", name)} ^ _PRIVATE_METHODS:
        _changed(f"its strategies' method {min(odd)}")


check_flower()

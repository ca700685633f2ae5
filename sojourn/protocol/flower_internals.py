"""Every name that we take from outside Flower's public API. Check these on an upgrade."""

import contextlib
from typing import Any, cast

import httpx
from flwr.app import Array, Error, Message, RecordDict
from flwr.app.message import make_message
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode
from flwr.common.serde import recorddict_from_proto, recorddict_to_proto
from flwr.common.serde_utils import metadata_from_proto
from flwr.proto import control_pb2, message_pb2, recorddict_pb2
from flwr.serverapp import Grid
from flwr.supercore.inflatable.inflatable_object import iterate_object_tree
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents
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


def message_state(message: Message) -> dict[str, Any]:
    """Return what a checkpoint keeps of a request."""
    about = message.metadata
    address = {"node": about.dst_node_id, "type": about.message_type, "id": about.message_id}
    return {"content": message.content} | address


def message_from_state(state: dict[str, Any]) -> Message:
    message = Message(state["content"], state["node"], state["type"])
    set_message_id(message, state["id"])
    return message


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


def is_on_superlink(grid: object) -> bool:
    """Whether this is the Grid of a real SuperLink. Importing its class would take 0.4 s."""
    return any(kind.__name__ == "HttpGrid" for kind in type(grid).__mro__)


class Upload:
    """A reply that a SuperLink has announced, and whose parts may still be on their way to it."""

    def __init__(self, grid: Any, envelope: message_pb2.Message, tree: message_pb2.ObjectTree):
        self._grid, self._metadata = grid, metadata_from_proto(envelope.metadata)
        self._caller = {"node": grid.node, "run_id": grid.run.run_id}
        self._id = tree.object_id
        self._parts = dict.fromkeys((part.object_id for part in iterate_object_tree(tree)), b"")

    def fetch(self) -> Message | None:
        """Fetch the parts that have come, and return the reply if that was all of them."""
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
        with contextlib.suppress(httpx.HTTPError):  # this only frees the SuperLink's copy
            client.ConfirmMessageReceived(
                message_pb2.ConfirmMessageReceivedRequest(
                    message_object_id=self._id, **self._caller
                )
            )
        try:
            reply = cast(Message, inflate_object_from_contents(self._id, self._parts))
            set_message_id(reply, self._id)
        except Exception as error:  # whatever one node sends must not end the run
            return self._failure(f"The node's upload is not a message ({error!r}).")
        return reply

    def _failure(self, reason: str) -> Message:
        return make_message(self._metadata, error=Error(ErrorCode.MESSAGE_UNAVAILABLE, reason))


def announced_uploads(grid: Any, message_ids: list[str]) -> dict[str, Upload]:
    """The replies that nodes have begun to send, by the id of the message that each answers."""
    from flwr.proto.runtime_pb2 import PullAppMessagesRequest

    found = grid._runtime_client.PullMessages(PullAppMessagesRequest(message_ids=message_ids))
    return {
        envelope.metadata.reply_to_message_id: Upload(grid, envelope, tree)
        for envelope, tree in zip(found.messages_list, found.message_object_trees, strict=True)
    }


def poll_often(grid: Grid) -> None:
    """Flower's simulation would look for replies only ten times a second."""
    vars(grid)["pull_interval"] = 0.002


def set_sender(message: Message, node_id: int) -> None:
    message.metadata.__dict__["_src_node_id"] = node_id


def content_to_bytes(content: RecordDict) -> bytes:
    return bytes(recorddict_to_proto(content).SerializeToString())


def content_from_bytes(data: bytes) -> RecordDict:
    return recorddict_from_proto(recorddict_pb2.RecordDict.FromString(data))


class Control:
    """A SuperLink's control API, without the second that each `flwr` command takes to start."""

    def __init__(self, address: str, certificate_file: str) -> None:
        from flwr.cli.typing import SuperLinkConnection
        from flwr.cli.utils import init_http_client_from_connection

        connection = SuperLinkConnection("fleet", address, certificate_file)
        self._client = init_http_client_from_connection(connection)

    def nodes(self) -> dict[bytes, tuple[int, bool]]:
        """By public key: each registered node's id, and whether it is online."""
        found = self._client.ListNodes(control_pb2.ListNodesRequest()).nodes_info
        return {
            node.public_key: (node.node_id, node.status == "online")
            for node in found
            if node.status != "unregistered"
        }

    def register(self, public_key: bytes) -> int:
        return int(
            self._client.RegisterNode(
                control_pb2.RegisterNodeRequest(public_key=public_key)
            ).node_id
        )

    def unregister(self, node_id: int) -> None:
        self._client.UnregisterNode(control_pb2.UnregisterNodeRequest(node_id=node_id))

    def stop_runs(self) -> None:
        for run_id, run in self._client.ListRuns(control_pb2.ListRunsRequest()).run_dict.items():
            if run.status.status != "finished":
                self._client.StopRun(control_pb2.StopRunRequest(run_id=run_id))

    def last_failure(self) -> str:
        """Why the latest run that has ended failed, if it did."""
        runs = self._client.ListRuns(control_pb2.ListRunsRequest()).run_dict.values()
        ended = sorted(
            (r for r in runs if r.status.status == "finished"), key=lambda r: r.pending_at
        )
        return (
            str(ended[-1].status.details)
            if ended and ended[-1].status.sub_status == "failed"
            else ""
        )

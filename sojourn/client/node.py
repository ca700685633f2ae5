"""Where a node keeps its secrets."""

from flwr.app import ConfigRecord, Context, RecordDict

from sojourn.errors import RefusedError
from sojourn.privacy.vault import FileVault, MemoryVault, Vault
from sojourn.protocol import records

VAULT_SETTING = "vault"  # of a real node's own configuration, which no run can change
UNMASKED_SETTING = "may-send-unmasked"  # likewise
_RECORD = "sojourn.vault"


def is_real(context: Context) -> bool:
    return VAULT_SETTING in context.node_config


def state_vault(state: RecordDict) -> MemoryVault:
    if _RECORD not in state:
        state[_RECORD] = ConfigRecord()
    return MemoryVault(records.of_kind(state, ConfigRecord)[_RECORD])


def vault_of(context: Context, path: str | None = None, or_state: bool = False) -> Vault:
    """`path` may name the node's settings, as in `keys/{partition-id}.vault`."""
    if is_real(context):
        return FileVault(str(context.node_config[VAULT_SETTING]))
    if path:
        return FileVault(path.format_map(context.node_config))
    if or_state:
        return state_vault(context.state)
    raise RefusedError(f"the node has no vault: start it with --node-config '{VAULT_SETTING}=...'")

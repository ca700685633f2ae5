"""A simulation's fresh fleet: each node's keys and ledger, made when it is first needed."""

from flwr.app import RecordDict

from sojourn.client.node import state_vault
from sojourn.client.workload import Workload
from sojourn.privacy import keys
from sojourn.privacy.ledger import Ledger
from sojourn.privacy.vault import MemoryVault
from sojourn.storage.state import State


class Enrolment:
    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self.states: dict[int, RecordDict] = {}
        self.helpers: list[int] = []
        self.roster: keys.Roster | None = None
        self._authority_entries: dict[str, bytes] = {}
        config, masks = workload.config, workload.config.secure_aggregation
        if masks.enabled:
            self.helpers = [config.fleet.size + index for index in range(masks.helpers)]
            vaults = [state_vault(self.states.setdefault(n, RecordDict())) for n in self.helpers]
            for vault in vaults:
                keys.pin(vault, self._authority.public_key)
            public_keys = [keys.helper_key(vault) for vault in vaults]
            self.roster = self._authority.sign_roster(public_keys, masks.min_cohort)

    @property
    def _authority(self) -> keys.Authority:
        return keys.Authority(MemoryVault(self._authority_entries))

    def state_dict(self) -> State:
        roster = self.roster and vars(self.roster)
        return {"states": self.states, "roster": roster, "authority": self._authority_entries}

    def load_state_dict(self, state: State) -> None:
        self.states, self._authority_entries = state["states"], state["authority"]
        self.roster = state["roster"] and keys.Roster(**state["roster"])

    def state(self, node: int) -> RecordDict:
        if node not in self.states:
            state = self.states[node] = RecordDict()
            self._workload.enrol(node, state_vault(state))
            if self.roster:
                certificate = self._authority.certify(keys.vehicle_key(state_vault(state)))
                keys.pin(state_vault(state), self._authority.public_key, certificate)
        return self.states[node]

    def ledger(self, node: int) -> Ledger | None:
        if self._workload.budget is None or node in self.helpers:
            return None
        return Ledger(state_vault(self.state(node)), self._workload.ledger_name)

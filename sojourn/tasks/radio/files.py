"""Building an agent by name, and saving and loading it as a policy file."""

from dataclasses import asdict
from pathlib import Path

import torch

from sojourn.errors import InputError
from sojourn.storage import weight_files
from sojourn.tasks.radio.agent import Agent, Size
from sojourn.tasks.radio.drqn import DRQN
from sojourn.tasks.radio.sac import SAC

AGENTS: dict[str, type[SAC | DRQN]] = {"sac": SAC, "drqn": DRQN}
KIND = "radio policy"
PUBLIC = Path(__file__).parent / "public"  # trained on generated traffic alone


def build(name: str, size: Size, seed: int) -> Agent:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return AGENTS[name](size)


def name_of(agent: Agent) -> str:
    return type(agent).__name__.lower()


def save(agent: Agent, path: Path) -> None:
    weight_files.save(path, KIND, agent, {"agent": name_of(agent), **asdict(agent.size)})


def load(path: Path) -> Agent:
    tensors, shape = weight_files.load(path, KIND)
    try:
        with torch.device("meta"):
            agent = AGENTS[shape.pop("agent")](Size(**shape))
        agent.load_state_dict({name: each.float() for name, each in tensors.items()}, assign=True)
    except (RuntimeError, TypeError, KeyError, ValueError) as error:
        raise InputError(f"{path} does not fit its own label: {str(error)[:200]}") from None
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise InputError(f"{path} holds weights that are not finite.")
    return agent

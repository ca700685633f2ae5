"""Running SUMO's programs, from the eclipse-sumo wheel."""

import subprocess
from pathlib import Path

import sumo  # also points SUMO_HOME and PROJ at the wheel's data

from sojourn.errors import InputError

SYSTEM_LIBRARIES = "libx11-6 libxext6 libxrender1 libgl1 libatomic1 libexpat1"


def program(name: str) -> str:
    return str(Path(sumo.SUMO_HOME, "bin", name))


def run(name: str, arguments: list[str], subject: str, folder: Path) -> None:
    done = subprocess.run(
        [program(name), *arguments], cwd=folder, capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        raise failure(subject, done.stderr)


def failure(subject: str, log: str) -> InputError:
    if "error while loading shared libraries" in log:
        return InputError(f"SUMO lacks system libraries. Run: apt-get install {SYSTEM_LIBRARIES}")
    lines = log[max(log.find("Error:"), 0) :].replace("Quitting (on error).", "").splitlines()
    cause = " ".join(line.removeprefix("Error:").strip() for line in lines[:3]).strip()
    return InputError(f"SUMO cannot run {subject}: {cause or 'it stopped without a message.'}")

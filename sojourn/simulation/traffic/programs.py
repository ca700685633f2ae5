"""Running SUMO's programs, from the eclipse-sumo wheel."""

import re
import signal
import subprocess
from pathlib import Path

import sumo  # also points SUMO_HOME and PROJ at the wheel's data

from sojourn.errors import InputError, RunFailedError

SYSTEM_LIBRARIES = "libx11-6 libxext6 libxrender1 libgl1 libatomic1 libexpat1"
# On SIGINT or SIGTERM, SUMO prints this and then exits with 0, as if the scenario had ended.
_INTERRUPTED = "Interrupt signal received"
_NOT_THE_INPUTS_FAULT = re.compile(r"tcpip::|bad_alloc")


class SumoLostError(RunFailedError):
    """A SUMO that we started went away before its work was done. Another try may succeed."""


def program(name: str) -> str:
    return str(Path(sumo.SUMO_HOME, "bin", name))


def run(name: str, arguments: list[str], subject: str, folder: Path) -> None:
    done = subprocess.run(
        [program(name), *arguments], cwd=folder, capture_output=True, text=True, errors="replace"
    )
    if error := failure(subject, done.returncode, done.stdout + done.stderr):
        raise error


def failure(subject: str, code: int, log: str) -> InputError | SumoLostError | None:
    """What went wrong with a program that has ended, if anything, by its exit code and output."""
    if "error while loading shared libraries" in log:
        return InputError(f"SUMO lacks system libraries. Run: apt-get install {SYSTEM_LIBRARIES}")
    if code < 0:
        return lost(subject, f"signal {-code} ({signal.strsignal(-code)}) ended it")
    if _INTERRUPTED in log:
        return lost(subject, "a signal told it to stop")
    if not code:
        return None
    lines = log[max(log.find("Error:"), 0) :].replace("Quitting (on error).", "").splitlines()
    cause = " ".join(line.removeprefix("Error:").strip() for line in lines[:3]).strip()
    if not cause or _NOT_THE_INPUTS_FAULT.search(cause):
        return lost(subject, f"it exited with code {code} ({cause or 'no message'})")
    return InputError(f"SUMO cannot run {subject}: {cause}")


def lost(subject: str, cause: str = "it stopped without a message") -> SumoLostError:
    return SumoLostError(f"SUMO was lost while it ran {subject}: {cause}.")

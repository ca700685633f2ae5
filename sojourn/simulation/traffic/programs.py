"""SUMO's programs, and the scenarios that they run.

A scenario is made safe to run: it reads the user's files and writes none.
"""

import gzip
import math
import os
import re
import signal
import subprocess
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from subprocess import PIPE, STDOUT
from urllib.parse import quote, unquote
from xml.etree import ElementTree
from xml.parsers import expat

import sumo  # also points SUMO_HOME and PROJ at the wheel's data
from sumolib.miscutils import parseTime

from sojourn.errors import InputError, RunFailedError
from sojourn.simulation.traffic import cache, classes

SYSTEM_LIBRARIES = "libx11-6 libxext6 libxrender1 libgl1 libatomic1 libexpat1"
# On SIGINT or SIGTERM, SUMO prints this and then exits with 0, as if the scenario had ended.
_INTERRUPTED = "Interrupt signal received"
_NOT_THE_INPUTS_FAULT = re.compile(r"tcpip::|bad_alloc")

# None of these changes how vehicles move, and each could change or block what we read.
_DROPPED_SECTIONS = {"output", "report", "fcd_device", "traci_server"}
# SUMO sees a scenario's folder under this name, since a comma in the real one would split a list.
_FOLDER = "scenario-folder"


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
    """Return the error that an ended program's exit code and output show, if there is one."""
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
    cause = re.sub(rf"[^\s']*{_FOLDER}/", "", cause)
    if not cause or _NOT_THE_INPUTS_FAULT.search(cause):
        return lost(subject, f"it exited with code {code} ({cause or 'no message'})")
    return InputError(f"SUMO cannot run {subject}: {cause}")


def lost(subject: str, cause: str = "it stopped without a message") -> SumoLostError:
    return SumoLostError(f"SUMO was lost while it ran {subject}: {cause}.")


@dataclass(frozen=True)
class Scenario:
    name: str
    scratch: Path
    options: dict[str, str]
    warm_up_s: float = 0.0  # simulated before the first frame

    @classmethod
    def read(cls, config: Path, scratch: Path, warm_up_s: float = 0.0) -> "Scenario":
        # SUMO knows its options' synonyms and how it resolves paths, so let it spell them out.
        saved = scratch / "saved.sumocfg"
        (scratch / _FOLDER).symlink_to(config.absolute().parent)
        arguments = ["-c", f"{_FOLDER}/{config.name}", "--save-configuration", saved.name]
        run("sumo", arguments, str(config), scratch)
        options = {
            option.tag: _as_sumo_reads(option.attrib["value"])
            for section in ElementTree.parse(saved).getroot()
            for option in section
            if section.tag not in _DROPPED_SECTIONS and option.tag != "random"
        }
        if "net-file" not in options:
            raise InputError(f"{config} names no net-file, so it is not a SUMO scenario.")
        return cls(str(config), scratch, options, warm_up_s)

    @property
    def net(self) -> Path:
        return self.scratch / unquote(self.options["net-file"].split(",")[0])

    @property
    def begin_s(self) -> float:
        return self._seconds("begin", "0")

    @property
    def first_frame_s(self) -> float:
        return self.begin_s + self.warm_up_s

    @property
    def frame_s(self) -> float:
        return frame_period_s(self._seconds("step-length", "1"))

    def arguments(self) -> list[str]:
        root = ElementTree.Element("configuration")
        for name, value in self.options.items():
            ElementTree.SubElement(root, name, value=value)
        config = self.scratch / "run.sumocfg"
        ElementTree.ElementTree(root).write(config)
        # Detectors name their own output files. SUMO puts this prefix before each file's name,
        # after its folder: from any folder it climbs to the root, then down into the scratch.
        prefix = "../" * 64 + str(self.scratch).lstrip("/") + "/"
        return [
            *("-c", str(config), "--output-prefix", prefix, "--no-step-log", "--no-warnings"),
            *("--xml-validation", "never", "--xml-validation.routes", "never"),
        ]

    def check(self) -> None:
        """Load every route now. In a run, SUMO meets a broken one only when it falls due."""
        command = [program("sumo"), *self.arguments(), "--route-steps", "0", "--verbose"]
        log = []
        with subprocess.Popen(
            command, cwd=self.scratch, stdout=PIPE, stderr=STDOUT, text=True, errors="replace"
        ) as process:
            for line in process.stdout or ():
                if line.startswith("Loading done"):
                    process.kill()
                    return
                log.append(line)
        error = failure(self.name, process.returncode, "".join(log))
        raise error or lost(self.name)

    def vehicle_classes(self) -> dict[str, str]:
        """Return the class of each vehicle type, which SUMO's output leaves out."""
        found = dict(classes.SUMO_TYPES)
        for option in ("additional-files", "load-state", "route-files"):
            for name in self.options.get(option, "").split(","):
                _read_types(cache.find(name, self.scratch), found)
        return found

    def fingerprint(self) -> str:
        """Hash everything that decides the traffic, but not where its files lie."""
        options = cache.options_hash(self.options, self.scratch)
        return cache.text_hash([version("eclipse-sumo"), str(self.warm_up_s), options])

    def _seconds(self, option: str, default: str) -> float:
        text = self.options.get(option, default)
        try:
            return float(parseTime(text))
        except (ValueError, TypeError):
            raise InputError(f"{self.name} has {option} = {text!r}, which is no time.") from None


def _as_sumo_reads(value: str) -> str:
    """Mend a saved list of files. SUMO saves them after their folder as they were typed, but
    when it reads them, it first strips their blanks and fills in their variables."""
    items = value.split(",")
    for index, item in enumerate(items):
        if item.startswith(f"{_FOLDER}/"):
            typed = unquote(item.removeprefix(f"{_FOLDER}/")).strip()
            path = Path(_FOLDER, os.path.expandvars(typed) if "${" in typed else typed)
            items[index] = quote(str(Path(typed).expanduser() if typed[:2] == "~/" else path))
    return ",".join(items)


def _read_types(path: Path | None, found: dict[str, str]) -> None:
    def start(tag: str, attributes: dict[str, str]) -> None:
        if tag == "vType":
            inherited = found.get(attributes.get("refId", attributes["id"]), "passenger")
            found[attributes["id"]] = classes.class_of(attributes.get("vClass", inherited))
        elif tag == "include" and path:
            _read_types(cache.find(attributes["href"], path.parent), found)

    if path:
        parser = expat.ParserCreate()
        parser.StartElementHandler = start
        with path.open("rb") as file:
            is_packed = file.peek(2).startswith(b"\x1f\x8b")
            try:
                parser.ParseFile(gzip.GzipFile(fileobj=file) if is_packed else file)
            except (expat.ExpatError, ValueError) as error:
                raise InputError(
                    f"Cannot read the vehicle types in {path.name}: {error}."
                ) from None


def frame_period_s(step_length_s: float) -> float:
    """Return the time between frames: the fewest whole SUMO steps that last at least a second."""
    return round(step_length_s * math.ceil(round(1 / step_length_s, 6)), 3)

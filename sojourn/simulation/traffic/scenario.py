"""A SUMO configuration, made safe to run: it reads the user's files and writes none."""

import math
import subprocess
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from subprocess import PIPE, STDOUT
from urllib.parse import unquote
from xml.etree import ElementTree

from sumolib.miscutils import parseTime

from sojourn.errors import InputError
from sojourn.simulation.traffic import contents, programs

# None of these changes how vehicles move, and each could change or block what we read.
_DROPPED_SECTIONS = {"output", "report", "fcd_device", "traci_server"}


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
        programs.run(
            "sumo", ["-c", str(config), "--save-configuration", str(saved)], str(config), scratch
        )
        options = {
            option.tag: option.attrib["value"]
            for section in ElementTree.parse(saved).getroot()
            for option in section
            if section.tag not in _DROPPED_SECTIONS and option.tag != "random"
        }
        if "net-file" not in options:
            raise InputError(f"{config} names no net-file, so it is not a SUMO scenario.")
        return cls(str(config), scratch, options, warm_up_s)

    @property
    def net(self) -> Path:
        return self.scratch / unquote(self.options["net-file"])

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
        command = [programs.program("sumo"), *self.arguments(), "--route-steps", "0", "--verbose"]
        log = []
        with subprocess.Popen(
            command, cwd=self.scratch, stdout=PIPE, stderr=STDOUT, text=True, errors="replace"
        ) as process:
            for line in process.stdout or ():
                if line.startswith("Loading done"):
                    process.kill()
                    return
                log.append(line)
        error = programs.failure(self.name, process.returncode, "".join(log))
        raise error or programs.lost(self.name)

    def fingerprint(self) -> str:
        """A hash of everything that decides the traffic, and not of where its files lie."""
        options = contents.options_hash(self.options, self.scratch)
        return contents.text_hash([version("eclipse-sumo"), str(self.warm_up_s), options])

    def _seconds(self, option: str, default: str) -> float:
        text = self.options.get(option, default)
        try:
            return float(parseTime(text))
        except (ValueError, TypeError):
            raise InputError(f"{self.name} has {option} = {text!r}, which is no time.") from None


def frame_period_s(step_length_s: float) -> float:
    """The whole number of SUMO steps that first reaches a second."""
    return round(step_length_s * math.ceil(round(1 / step_length_s, 6)), 3)

import re
import subprocess
import sys
from pathlib import Path

import pytest
from flwr.app import Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from sojourn import client, strategies
from sojourn.privacy import keys
from sojourn.privacy.vault import MemoryVault
from sojourn.simulation import MobileGrid
from tests.stage import Nodes, adds, arrays

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Blocks marked `python` stand alone. Those marked `py` are lines from a larger program.
SNIPPETS = {
    page.name: "\n".join(blocks)
    for page in PAGES
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("page", SNIPPETS)
def test_a_pages_python_runs(page, tmp_path):
    done = subprocess.run([sys.executable, "-c", SNIPPETS[page]], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


FRAGMENTS = [
    b for page in PAGES for b in re.findall(r"```py\n(.*?)```", page.read_text(), re.DOTALL)
]


@pytest.mark.parametrize("fragment", FRAGMENTS, ids=lambda fragment: fragment[:30])
def test_a_fragment_runs_in_a_program_that_has_what_it_names(fragment, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    helpers = [keys.helper_key(MemoryVault()) for _ in range(2)]
    Path("roster.json").write_text(keys.Authority(MemoryVault()).sign_roster(helpers).to_json())
    program = (
        vars(client) | vars(strategies) | {"ClientApp": ClientApp, "MetricRecord": MetricRecord}
    )
    program |= {"MobileGrid": MobileGrid, "grid": Nodes(adds(1), adds(2))}
    program |= {"message": Message(RecordDict(), 1, "train"), "loader": [1], "dataset": [1]}
    program |= {"initial_arrays": arrays(0.0), "evaluate": lambda *_: MetricRecord({"loss": 1.0})}
    exec(fragment, program)

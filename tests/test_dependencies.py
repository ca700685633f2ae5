"""The project declares what it imports, and imports what it declares."""

import ast
import re
import sys
import tomllib
from functools import cache
from importlib.metadata import packages_distributions
from pathlib import Path

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
PROVIDERS = packages_distributions()
PUBLIC_FLOWER = {
    *("flwr.app", "flwr.clientapp", "flwr.clientapp.typing", "flwr.server"),
    *("flwr.serverapp", "flwr.serverapp.exception", "flwr.serverapp.strategy"),
}


def names(requirements):
    return {re.match(r"[\w.-]+", each)[0].lower().replace("_", "-") for each in requirements}


@cache
def imports(folder):
    """Each module that a file of this folder imports, as (file, module)."""
    found = set()
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                found |= {(path.name, alias.name) for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                found.add((path.name, node.module))
    return found


def imported(*folders):
    """The distributions that these folders import."""
    own = {path.name for path in ROOT.iterdir()} | {*sys.stdlib_module_names}
    tops = {module.partition(".")[0] for folder in folders for _, module in imports(folder)}
    return names(name for top in tops - own for name in PROVIDERS.get(top, [top]))


def test_the_package_imports_exactly_its_dependencies():
    pinned_for_sumo = {"sumo-data"}
    declared = names([*PROJECT["dependencies"], *EXTRAS["cuda"], *EXTRAS["timm"]])
    assert imported("sojourn") | pinned_for_sumo == declared


def test_tests_and_benchmarks_import_only_what_is_declared():
    product = names(PROJECT["dependencies"])
    for_tests = names([*EXTRAS["dev"], *EXTRAS["timm"]])
    assert imported("tests", "scripts", "experiments", "examples") <= product | for_tests
    assert imported("benchmarks") - product == names(EXTRAS["benchmarks"])


def test_only_one_file_imports_flowers_private_modules():
    flowers = {(file, module) for file, module in imports("sojourn") if module.startswith("flwr.")}
    assert {file for file, module in flowers if module not in PUBLIC_FLOWER} == {
        "flower_internals.py"
    }

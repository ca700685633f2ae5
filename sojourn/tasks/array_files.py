"""Read a .npz file, however its arrays are named."""

import pickle
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from sojourn.errors import InputError
from sojourn.tasks.datasets import USES, ArraysOnly, Found, Pair

_PLAIN_INPUTS = {"x", "images", "inputs", "features", "data"}
_PLAIN_TARGETS = {"y", "labels", "targets", "target"}
_PLAIN_WORDS = _PLAIN_INPUTS | _PLAIN_TARGETS | {"train", "test"}
_INPUTS = _PLAIN_INPUTS | {"xs", "image", "img", "imgs", "input", "feature", "feats", "samples"}
_TARGETS = _PLAIN_TARGETS | {"ys", "label", "lbl", "lbls", "output", "outputs"}
_USES = USES | {"tr": "train", "trn": "train", "te": "test", "tst": "test", "va": "validation"}
_WORDS = sorted({*_INPUTS, *_TARGETS, *_USES, "set", "dataset"}, key=len, reverse=True)
_WORD = "|".join(_WORDS)
_CLASS_NAMES = ("classes", "classnames", "labelnames", "targetnames")
_POSITIONAL = {"arr_0": "x", "arr_1": "y"}  # as `np.savez(path, x, y)` names them


def read(path: Path, as_stored: bool) -> Found:
    """Read the inputs and targets for each use.

    as_stored: a file with plainly named training arrays gives only those and the test arrays.
    """
    try:
        with zipfile.ZipFile(path) as file:
            members = {name.removesuffix(".npy"): name for name in file.namelist()}
            pairs = _pairs(list(members), as_stored, path)
            used = [name for pair in pairs.values() for name in pair]
            names = [name for name in members if _squashed(name) in _CLASS_NAMES][:1]
            arrays = {name: _array(file, members[name]) for name in used + names}
    except InputError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{path} is not a .npz file of plain arrays: {error}. "
            "Save the data with np.savez(path, x=inputs, y=targets)."
        ) from None
    found: dict[str, Pair] = {
        use: (_channels_first(arrays[x]), arrays[y]) for use, (x, y) in pairs.items()
    }
    unused = ", ".join(name for name in members if name not in arrays)
    why = "With task.standardise=false, only plainly named training and test arrays are read."
    why = why if as_stored else "Pairs such as x_train and y_train, or x_val and y_val, are read."
    return Found(
        found["train"],
        found.get("test"),
        found.get("validation"),
        notices=(f"These arrays of {path} are not used: {unused}. {why}",) if unused else (),
        class_names=arrays[names[0]].astype(str).reshape(-1).tolist() if names else (),
    )


def _pairs(names: list[str], as_stored: bool, path: Path) -> dict[str, tuple[str, str]]:
    """Return the names of the inputs and the targets for each use that has both."""
    spelled = _POSITIONAL if {*names} == {*_POSITIONAL} else {name: name for name in names}
    roles = {name: role for name, spelling in spelled.items() if (role := _role(spelling))}
    plain = {name: role for name, role in roles.items() if _is_plain(name)}
    if as_stored and {("train", "inputs"), ("train", "targets")} <= {*plain.values()}:
        roles = plain
    chosen = {}
    for role in dict.fromkeys(roles.values()):
        rivals = [name for name in roles if roles[name] == role]
        if len(rivals := [name for name in rivals if name in plain] or rivals) > 1:
            raise InputError(f"{path} has both {rivals[0]} and {rivals[1]}; keep one of them.")
        chosen[role] = rivals[0]
    if not {("train", "inputs"), ("train", "targets")} <= chosen.keys():
        raise InputError(
            f"{path} holds {', '.join(names) or 'nothing'}. It needs x and y, "
            "or x_train, y_train, x_test and y_test."
        )
    labelled = {use: name for (use, side), name in chosen.items() if side == "targets"}
    for use, name in labelled.items():
        if (use, "inputs") not in chosen:
            raise InputError(f"{path} has {name}, but no inputs for it. Add x_{use}.")
    return {use: (chosen[use, "inputs"], name) for use, name in labelled.items()}


def _role(name: str) -> tuple[str, str] | None:
    """Return an array's use and side, as ("validation", "inputs") for `X_val` or `validImages`."""
    parts = re.findall("[a-z0-9]+", name.lower())
    words = [word for part in parts for word in re.findall(_WORD, part)]
    uses = {_USES[word] for word in words if word in _USES} or {"train"}
    if "".join(words) != "".join(parts) or len(uses) > 1 or not {*words} & (_INPUTS | _TARGETS):
        return None
    return uses.pop(), "targets" if {*words} & _TARGETS else "inputs"


def _is_plain(name: str) -> bool:
    words = {*re.split("[-_]", name.lower())}
    return words <= _PLAIN_WORDS and not (words & _PLAIN_INPUTS and words & _PLAIN_TARGETS)


def _squashed(name: str) -> str:
    return re.sub("[^a-z]", "", name.lower())


def _array(file: zipfile.ZipFile, name: str) -> NDArray[Any]:
    """Read an array. pandas gives strings and mixed columns as objects, which NumPy pickles."""
    with file.open(name) as member:
        is_first_version = npy.read_magic(member) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        if not read_header(member)[2].hasobject:
            member.seek(0)
            array = npy.read_array(member)
        else:
            try:
                array = np.array(ArraysOnly(member).load().tolist())
            except (pickle.UnpicklingError, ValueError, TypeError, AttributeError) as error:
                raise ValueError(f"{name} holds Python objects or uneven rows ({error})") from None
    if array.dtype.kind in "OVc":
        raise ValueError(f"{name} holds something other than real numbers or strings, such as None")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _channels_first(inputs: NDArray[Any]) -> NDArray[Any]:
    if inputs.ndim == 3:
        return inputs[:, None]
    if inputs.ndim == 4 and inputs.shape[3] <= 4 < inputs.shape[1]:
        return np.moveaxis(inputs, 3, 1)
    return inputs

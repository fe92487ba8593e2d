"""First weights: finding their file, and their place in a network."""

import importlib
import pickle
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from segbench_lib.errors import InputError, some
from segbench_lib.files import users_path
from segbench_lib.params import HUB, HUB_NAME

_HUB_FILE = "model.safetensors"
_HOLDERS = ("model", "state_dict", "model_state_dict", "model_state", "net")  # where checkpoints keep the weights
_WHOLE_SHARE = 0.9  # of the file's tensors, or else of those of the part of the network that they go to
_CHANCE_SHARE = 0.5  # of the file's tensors: fewer may fit by chance


def weights_file(source: str) -> Path:
    if source.startswith(HUB):
        return _downloaded(source)
    if not (path := users_path(source)).is_file():
        raise InputError(f"first_weights: {path} is no file. For a model on the hub, write {HUB}owner/name.")
    return path


def load_first_weights(network: nn.Module, source: str, classes: int) -> str:
    """Set the tensors that `source` has. Returns a sentence on what was set, which names no path.

    Names may differ by what comes before them, as a backbone's do from those of the network around it.
    """
    given, own = _read(weights_file(source)), network.state_dict()
    dropped, added = _prefixes(given, own, source)
    moved = {added + name[len(dropped) :]: tensor for name, tensor in given.items() if name.startswith(dropped)}
    fitting = {name: tensor for name, tensor in moved.items() if name in own and own[name].shape == tensor.shape}
    new_head = [name for name in moved if name in own and _differs_in_classes(own[name], moved[name], classes)]
    unused = [name for name in given if not name.startswith(dropped) or added + name[len(dropped) :] not in fitting]
    places = [name for name in own if name.startswith(added) and _is_learnt(name)]
    is_whole = len(fitting) + len(new_head) >= _WHOLE_SHARE * min(len(given), len(places))
    misshapen = [name for name in moved if name in own and name not in fitting and name not in new_head]
    if len(fitting) < _CHANCE_SHARE * len(given) or not is_whole:
        cause = f"Shapes differ in {some(misshapen, 3)}" if misshapen else f"It has no place for {some(unused, 3)}"
        raise InputError(
            f"first_weights: only {len(fitting)} of the {len(given)} tensors in {source} fit the network. {cause}. "
            "Check the network's size, or load the weights in its builder."
        )
    network.load_state_dict(fitting, strict=False)
    parameters = dict(network.named_parameters())
    total = sum(weight.numel() for weight in parameters.values())
    share = sum(parameters[name].numel() for name in fitting if name in parameters) / max(1, total)
    origin = source if source.startswith(HUB) else "a file"
    where = f", under {added[:-1]}" if added else ""
    left = f" Not used: {some(unused, 3)}." if unused else ""
    return f"First weights from {origin} set {len(fitting)} tensors{where}: {share:.1%} of the parameters.{left}"


def _prefixes(given: Mapping[str, Tensor], own: Mapping[str, Tensor], source: str) -> tuple[str, str]:
    """What to drop from the front of the file's names, and what to put there, so that the most of them fit."""
    places = defaultdict(list)
    for name, tensor in own.items():
        for start, rest in _cuts(name):
            places[rest, tensor.shape].append(start)
    votes = Counter(
        (dropped, added)
        for name, tensor in given.items()
        for dropped, rest in _cuts(name)
        for added in places[rest, tensor.shape]
    )
    most = max(votes.values(), default=0)
    if votes["", ""] == most or given.keys() <= own.keys():
        return "", ""
    best = sorted((pair for pair in votes if votes[pair] == most), key=lambda pair: len(pair[0] + pair[1]))
    dropped, added = best[0]
    # A longer pair may say the same: both go on with the same words.
    rivals = [pair for pair in best if pair != (dropped + pair[0][len(dropped) :], added + pair[0][len(dropped) :])]
    if rivals and most > _CHANCE_SHARE * len(given):
        readings = " and ".join(f"'{old}*' as '{new}*'" for old, new in (best[0], rivals[0]))
        raise InputError(
            f"first_weights: {source} fits the network in more than one way: {readings}. Load it in the builder."
        )
    return ("", "") if rivals else (dropped, added)


def _cuts(name: str) -> list[tuple[str, str]]:
    return [(name[:at], name[at:]) for at in range(len(name)) if at == 0 or name[at - 1] == "."]


def _differs_in_classes(own: Tensor, given: Tensor, classes: int) -> bool:
    changed = [ours for ours, theirs in zip(own.shape, given.shape, strict=False) if ours != theirs]
    return own.ndim == given.ndim and changed == [classes]


def _is_learnt(name: str) -> bool:
    return not name.endswith("num_batches_tracked")  # older files lack it


def _read(path: Path) -> dict[str, Tensor]:
    """Never by unpickling objects, which could run any code."""
    content: Any
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"  # the hub's cache keeps files under names with no ending
    try:
        if is_safetensors:
            content = _optional("safetensors.torch", "safetensors").load_file(path)
        else:
            content = torch.load(path, map_location="cpu", weights_only=True)
    except InputError:
        raise
    except Exception as error:  # each reader has errors of its own for a damaged file
        objects = " It may hold more than tensors." * isinstance(error, pickle.UnpicklingError)
        raise InputError(
            f"first_weights: {path} cannot be read as weights.{objects} Give a safetensors file, or one saved with "
            "torch.save(network.state_dict(), FILE)."
        ) from None
    content = content if isinstance(content, Mapping) else {}
    content = next((content[name] for name in _HOLDERS if isinstance(content.get(name), Mapping)), content)
    tensors = {str(name): value for name, value in content.items() if isinstance(value, Tensor)}
    if not tensors:
        raise InputError(f"first_weights: {path} holds no named tensors. Save network.state_dict() in it.")
    return {name: tensor for name, tensor in tensors.items() if _is_learnt(name)}


@cache
def _downloaded(source: str) -> Path:
    hub, parts = _optional("huggingface_hub", "huggingface_hub"), HUB_NAME.fullmatch(source)
    assert parts
    file = parts["file"] or _HUB_FILE
    try:
        return Path(hub.hf_hub_download(parts["repository"], file, revision=parts["revision"]))
    except Exception as error:  # the client's errors, and those of the library that it connects with
        raise InputError(
            f"first_weights: cannot get {file} of {parts['repository']} from the hub: {str(error).splitlines()[0]} "
            "Check the name and the connection, or download the file and give its path."
        ) from None


def _optional(module: str, package: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(f"first_weights needs {package} where the network trains: pip install {package}") from None

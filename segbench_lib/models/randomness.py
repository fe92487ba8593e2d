"""Making a network's random numbers repeatable."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_DROPOUTS = (
    F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout,
    torch.dropout, torch.dropout_, torch.feature_dropout, torch.alpha_dropout,
)  # fmt: skip
# Where each takes `dropout_p`, if not by name.
_ATTENTIONS: dict[Any, int] = {F.scaled_dot_product_attention: 4, F.multi_head_attention_forward: 10}
_DRAWS = (
    torch.rand, torch.rand_like, torch.randn, torch.randn_like, torch.randint, torch.randint_like, torch.randperm,
    torch.bernoulli, torch.normal, torch.multinomial, torch.poisson, Tensor.bernoulli, Tensor.multinomial,
    Tensor.bernoulli_, Tensor.uniform_, Tensor.normal_, Tensor.random_, Tensor.exponential_, Tensor.log_normal_,
)  # fmt: skip
_DRAWS_PER_SEED = 1000  # then the seed changes, so that a loop which draws until it is content ends


def seed_all(seed: int) -> None:
    """Seed torch, Python and NumPy, since a user's network may draw from any of them."""
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the host's generators for this block, and restore them afterwards."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            random.seed(seed)
            np.random.seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def generator_states() -> object:
    """Return the state of the host's generators, which differs once anything has been drawn."""
    _, words, position, *_ = np.random.get_state()
    return torch.get_rng_state().tolist(), random.getstate(), list(words), position


class FixedDraws(TorchFunctionMode):
    """Makes a forward pass the same on every device, for the parity check.

    Dropout drops nothing, and any other random draw is made on the host, whatever its device, type and layout.
    Each draw starts from one seed, whose first number is near a half. So a layer that is skipped by a chance of
    less than that is always run, and a wrong kernel cannot hide in it.
    """

    def __init__(self) -> None:
        super().__init__()
        self._draws = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DROPOUTS:
            return args[0] if args else kwargs["input"]
        if func in _DRAWS:
            return self._draw(func, args, kwargs)
        if func in _ATTENTIONS:
            place = _ATTENTIONS[func]
            if len(args) > place:
                args = (*args[:place], 0.0, *args[place + 1 :])
            else:
                kwargs = kwargs | {"dropout_p": 0.0}
        return func(*args, **kwargs)

    @torch.compiler.disable
    def _draw(self, func: Callable[..., Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        """Make a draw on the host, and return it on the device and in the type that the caller expects."""
        like = next((value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), torch.zeros(()))
        left_out = ("device", "dtype", "generator", "memory_format")
        options = {name: _on_host(value) for name, value in kwargs.items() if name not in left_out}
        with torch.random.fork_rng(devices=[]), torch._C.DisableTorchFunction():
            torch.default_generator.manual_seed(self._draws // _DRAWS_PER_SEED)
            drawn = func(*map(_on_host, args), **options)
        self._draws += 1
        dtype = kwargs.get("dtype") or (like.dtype if drawn.is_floating_point() else drawn.dtype)
        drawn = drawn.to(kwargs.get("device") or like.device, dtype)
        return args[0].copy_(drawn) if func.__name__.endswith("_") else drawn


def _on_host(value: Any) -> Any:
    """Copy a tensor to the host, contiguous and in float32. Other values pass through."""
    if not isinstance(value, Tensor):
        return value
    copied = value.detach().cpu().clone(memory_format=torch.contiguous_format)
    return copied.float() if copied.is_floating_point() else copied

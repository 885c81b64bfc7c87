"""PyTorch's global random generators: each device's own, and the one that cuDNN keeps for dropout in recurrent layers.

PyTorch has no call that reads cuDNN's. It seeds that anew, with a draw from the device's generator, at the first use
after the latter's state has been set. So `set_rng_state` alone would change the masks that an LSTM gets.
"""

from __future__ import annotations

import gc
import warnings
from collections.abc import Mapping
from typing import Any

import torch

_CURRENT = "cuda"  # It has no number, since a rank may get another GPU in the next attempt.


def device_states() -> dict[str, Any]:
    """Return the states of the accelerators' generators, as tensors of bytes. Reading them changes no later draw."""
    found = _cuda_states() if torch.cuda.is_initialized() else {}
    if torch.xpu.is_initialized():
        found["xpu"] = torch.xpu.get_rng_state()
    if torch.backends.mps.is_available():
        found["mps"] = torch.mps.get_rng_state()
    return found


def restore(saved: Mapping[str, Any]) -> None:
    """Put back the CPU's state, which is named "torch", and those of `device_states` whose devices this process has."""
    torch.set_rng_state(saved["torch"])
    if _CURRENT in saved and torch.cuda.is_available():
        _restore_cuda(saved)
    for name in saved.keys() & {"xpu", "mps"}:
        if getattr(torch, name).is_available():
            getattr(torch, name).set_rng_state(saved[name])


def _cuda_states() -> dict[str, Any]:
    found = {}
    with_dropout = _devices_with_recurrent_dropout()
    for name, index in _devices().items():
        found[name] = torch.cuda.get_rng_state(index)
        if index in with_dropout:
            buffer, drawn = _cudnn_buffer(index)
            if drawn:  # It was due to be seeded, and must stay so.
                torch.cuda.set_rng_state(found[name], index)
            else:
                found[f"{name} cudnn"] = buffer.cpu()
    return found


def _restore_cuda(saved: Mapping[str, Any]) -> None:
    for name, index in _devices().items():
        if name in saved:
            torch.cuda.set_rng_state(saved[name], index)
        if (content := saved.get(f"{name} cudnn")) is not None:
            # The seeding cannot be left out, so it is made to end where the device's generator stood.
            generator, (_, drawn) = torch.cuda.default_generators[index], _cudnn_buffer(index)
            generator.set_offset(generator.get_offset() - 2 * drawn)
            buffer, _ = _cudnn_buffer(index)
            if buffer.shape == content.shape:  # Its size depends on the model of the GPU.
                buffer.copy_(content)


def _devices() -> dict[str, int]:
    current = torch.cuda.current_device()
    return {_CURRENT if index == current else f"cuda:{index}": index for index in range(torch.cuda.device_count())}


def _devices_with_recurrent_dropout() -> set[int]:
    if torch.version.hip or not torch.backends.cudnn.enabled:
        return set()
    kinds: list[Any] = [torch.nn.RNNBase]
    for kind in kinds:
        kinds += kind.__subclasses__()
    layers = [each for each in gc.get_referrers(*kinds) if type(each) in kinds and vars(each).get("dropout")]
    return {weight.device.index for each in layers for weight in each.parameters() if weight.is_cuda}


def _cudnn_buffer(index: int) -> tuple[Any, int]:
    """Return the memory of cuDNN's generator, and how far the device's has moved to seed it, if that was due.

    A recurrent call keeps that memory for its backward pass. One of a single layer has no dropout to draw.
    """
    generator = torch.cuda.default_generators[index]
    before = generator.get_offset()
    with torch.inference_mode(False), torch.enable_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of weights that do not lie in one piece.
        one = torch.zeros(1, 1, 1, dtype=torch.float32, device=torch.device("cuda", index), requires_grad=True)
        with torch.autocast("cuda", enabled=False):
            output, _ = torch.rnn_tanh(one, one, [one[0].clone(), one[0].clone()], False, 1, 0.5, True, False, False)
    node: Any = output.grad_fn
    return node._saved_dropout_state, generator.get_offset() - before

"""Weights -> an open_clip model in fp32 on the CPU, without initialising or copying its parameters."""

import difflib
import hashlib
import pickle
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import open_clip
from open_clip.tokenizer import Tokenizer
from torch import nn
from torch.overrides import TorchFunctionMode

from clipviz.encode.weights import Weights, open_clip_arguments
from clipviz.errors import ClipvizError

RANDOM_FILLS = {"normal_", "uniform_", "kaiming_uniform_", "trunc_normal_"}
CHECKSUM_VALUES_PER_TENSOR = 256


def load_model(weights: Weights) -> tuple[Any, Tokenizer]:
    """The frozen model in evaluation mode, and its tokenizer."""
    name, pretrained = open_clip_arguments(weights)
    try:
        quick_gelu = False
        if pretrained:
            _check_names(name, pretrained)
            quick_gelu = open_clip.get_pretrained_cfg(name, pretrained).get("quick_gelu", False)
        with _AdoptCheckpoint():
            model = open_clip.create_model(
                name,
                pretrained,
                force_quick_gelu=quick_gelu,
                pretrained_text=False,
                require_pretrained=True,
                weights_only=True,
            )
        traits = open_clip.get_model_traits(model)
        if not hasattr(model, "visual") or not hasattr(model, "logit_scale") or traits.requires_naflex_data:
            raise ValueError("it is not a contrastive model of text and fixed-size images")
        return model.eval().requires_grad_(False), open_clip.get_tokenizer(name)
    except Exception as error:  # the hub client, torch, safetensors and timm each raise their own kinds
        raise ClipvizError(f"Cannot load the backbone {weights.name}: {_describe(error)}") from error


def weights_checksum(model: nn.Module) -> str:
    """A digest of the first values of every tensor: enough to tell checkpoints apart, without reading them whole."""
    digest = hashlib.sha256()
    for _, tensor in sorted(model.state_dict().items()):
        if tensor.is_floating_point():
            digest.update(tensor.flatten()[:CHECKSUM_VALUES_PER_TENSOR].float().numpy().astype("<f4").tobytes())
    return digest.hexdigest()[:16]


class _AdoptCheckpoint(TorchFunctionMode):
    """Skips random initialisation, and makes parameters take the checkpoint's tensors in place of copying them.

    A safetensors file then stays memory-mapped, and only the parts that are used are ever read. open_clip loads
    strictly, so no parameter is left unset.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        target = args[0] if args else kwargs.get("tensor")
        if isinstance(target, nn.Parameter):
            if func.__name__ in RANDOM_FILLS:
                return target
            if func.__name__ == "copy_" and args[1].shape == target.shape:
                target.data = args[1].to(target.dtype).contiguous()
                return target
        return func(*args, **kwargs)


def _check_names(model: str, pretrained: str) -> None:
    models = open_clip.list_models()
    if model not in models:
        raise ValueError(f"open_clip has no model {model!r}. The closest are {_closest(model, models)}.")
    tags = open_clip.list_pretrained_tags_by_model(model)
    if pretrained not in tags and not Path(pretrained).is_file():
        advice = f"The closest tags are {_closest(pretrained, tags)}." if tags else f"{model} has no published weights."
        raise ValueError(f"{pretrained!r} is neither a tag of {model} nor a file. {advice}")


def _closest(name: str, choices: list[str]) -> str:
    return ", ".join(difflib.get_close_matches(name, choices, n=5, cutoff=0))


def _describe(error: Exception) -> str:
    if isinstance(error, pickle.UnpicklingError):
        # torch's own message advises turning the protection off.
        return (
            "the file is not a checkpoint of plain tensors, and unpickling anything else could run code. "
            "Save the model's state_dict alone, or as safetensors."
        )
    return textwrap.shorten(str(error), 500) or type(error).__name__  # a mismatch lists every key

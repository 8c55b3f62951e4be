"""A CLIP model small enough to build in a test: seeded weights, 32 px images, the real tokenizer."""

import json
from pathlib import Path

import open_clip
import torch
from safetensors.torch import save_file


def save_tiny_clip(folder, seed=0, resnet=False, *, vision=None, text=None, preprocess=None, **model):
    """Write an open_clip model folder and return its backbone spec. Keyword options override parts of its config."""
    vit = {"layers": 2, "width": 32, "head_width": 16, "patch_size": 8}
    config = {
        "embed_dim": 16,
        "quick_gelu": True,
        "vision_cfg": {"image_size": 32} | ({"layers": [1, 2, 1, 1], "width": 8} if resnet else vit) | (vision or {}),
        "text_cfg": {"context_length": 77, "vocab_size": 49408, "width": 32, "heads": 2, "layers": 2} | (text or {}),
    } | model
    folder = Path(folder).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config, "preprocess_cfg": preprocess or {}}))
    save_file(seeded_weights(config, seed), folder / "open_clip_model.safetensors")
    return f"local-dir:{folder}"


def seeded_weights(config, seed):
    config = dict(config)
    model_type = open_clip.CustomTextCLIP if config.pop("custom_text", False) else open_clip.CLIP
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        state = model_type(**config).state_dict()
        # Biases and norms start as zeros and ones, which would hide a tower that dropped them.
        for tensor in state.values():
            if tensor.ndim == 1:
                tensor += 0.1 * torch.rand_like(tensor) - 0.05
    return state

"""The vision transformer tower."""

from typing import Any

import torch
from open_clip.transformer import VisionTransformer
from torch import Tensor

from clipviz.encode.kernels import Kernels
from clipviz.encode.transformer import Transformer


class ViTTower:
    def __init__(self, source: Any, kernels: Kernels) -> None:
        self.batch_size = max(1, round(kernels.rows_per_batch / len(source.positional_embedding)))
        # The patch embedding stays in fp32: flat backgrounds would repeat one rounding error in every patch.
        self.embed_patches = source.conv1.to(kernels.device)
        self.class_embedding = source.class_embedding.to(kernels.device)
        self.positional_embedding = source.positional_embedding.to(kernels.device)
        self.first_norm = source.ln_pre.to(kernels.device)
        self.transformer = Transformer(source.transformer, source.ln_post, source.proj, kernels)
        self.class_token = torch.tensor([0], device=kernels.device)

    @staticmethod
    def fits(source: Any) -> bool:
        return (
            type(source) is VisionTransformer
            and source.attn_pool is None
            and source.pool_type == "tok"
            and Transformer.fits(source.transformer)
        )

    def embed(self, images: Tensor) -> Tensor:
        """Normalised images, N x 3 x H x W -> the first block's input, N x tokens x width."""
        patches = self.embed_patches(images).flatten(2).transpose(1, 2)
        tokens = torch.cat([self.class_embedding.expand(len(images), 1, -1), patches], dim=1)
        return self.first_norm(tokens + self.positional_embedding)

    def __call__(self, images: Tensor) -> Tensor:
        return self.transformer(self.embed(images), self.class_token)[:, 0]

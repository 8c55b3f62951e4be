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

    def __call__(self, images: Tensor, prompts: Tensor | None = None) -> Tensor:
        """Normalised images, N x 3 x H x W -> N x D. `prompts`, depth x length x width, follow the patches."""
        patches = self.embed_patches(images).flatten(2).transpose(1, 2)
        x = torch.cat([self.class_embedding.expand(len(images), 1, -1), patches], dim=1) + self.positional_embedding
        start, deep = x.shape[1], []
        if prompts is not None:
            x, deep = torch.cat([x, prompts[0].expand(len(x), -1, -1)], dim=1), list(prompts[1:])
        return self.transformer(self.first_norm(x), self.class_token, deep=deep, start=start)[:, 0]

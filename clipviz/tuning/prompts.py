"""Class names behind learned context vectors, through the frozen text tower, with gradients."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from clipviz.data.prompts import fill
from clipviz.encode.backbone import Backbone
from clipviz.encode.packing import Pack, pack_prompts
from clipviz.encode.text import TOKENS_PER_PACK, tokenize

_TOKENS_HELD = 2048  # above this, activations are recomputed in the backward pass, which keeps memory flat


class PromptEncoder:
    """A prompt is the start token, the context, `fixed_words`, the name, `ending` and the end token."""

    def __init__(self, backbone: Backbone, length: int, ending: str = ".", fixed_words: str = "") -> None:
        self.tower, self.tokenizer = backbone.trainable_text_tower(), backbone.tokenizer
        self.length, self.template = length, fixed_words + "{}" + ending
        self._packs = lru_cache(4)(self._pack)

    def __call__(
        self, names: Sequence[str], context: Tensor, inserted: Tensor | None = None, deep: Tensor | None = None
    ) -> Tensor:
        """Raw features N x P x D of P names under N contexts, N x length x W.

        `inserted`, P x length x W, takes the place of each name's context two thirds of the way up. `deep`
        holds a context for each block after the first.
        """
        packs, restore = self._packs(tuple(names))
        recompute = torch.is_grad_enabled() and len(context) * sum(len(pack.tokens) for pack in packs) > _TOKENS_HELD
        parts = [
            checkpoint(self._encode, pack, context, inserted, deep, use_reentrant=False)
            if recompute
            else self._encode(pack, context, inserted, deep)
            for pack in packs
        ]
        return torch.cat(parts, dim=1)[:, restore]

    def _pack(self, names: tuple[str, ...]) -> tuple[list[Pack], Tensor]:
        # The stand-in words make the length check count the context. Negative ids then mark its places.
        texts = [tokenize("x " * self.length + fill(self.template, name), self.tokenizer) for name in names]
        marked = [[tokens[0], *range(-1, -1 - self.length, -1), *tokens[1 + self.length :]] for tokens in texts]
        packs = list(pack_prompts(marked, TOKENS_PER_PACK))
        return packs, torch.tensor([index for pack in packs for index in pack.prompts]).argsort()

    def _encode(self, pack: Pack, context: Tensor, inserted: Tensor | None, deep: Tensor | None) -> Tensor:
        fixed = self.tower.embed(pack).expand(len(context), -1, -1)
        # Every prompt shares the start token and the context, so they open the pack.
        vectors = torch.cat([fixed[:, :1], context, fixed[:, 1 + self.length :]], dim=1)
        if inserted is None:
            return self.tower(pack, vectors, () if deep is None else list(deep))
        return self._encode_with_insertion(pack, vectors, inserted[pack.prompts])

    def _encode_with_insertion(self, pack: Pack, vectors: Tensor, inserted: Tensor) -> Tensor:
        """The prompts share their prefix up to the insertion, and go on from there as a padded batch."""
        transformer, device = self.tower.transformer, vectors.device
        depth = 2 * len(transformer.blocks) // 3
        x = vectors + self.tower.positional_embedding[pack.positions]
        visible = torch.from_numpy(pack.visibility()).to(device)
        mask = transformer.mask(visible)
        for block in transformer.blocks[:depth]:
            x = block(x, mask)
        paths = [row.nonzero()[:, 0] for row in visible[pack.ends]]
        x = x[0, torch.nn.utils.rnn.pad_sequence(paths, batch_first=True)]
        x = torch.cat([x[:, :1], inserted, x[:, 1 + self.length :]], dim=1)
        causal = transformer.mask(torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=device).tril())
        for block in transformer.blocks[depth:]:
            x = block(x, causal)
        ends = x[range(len(x)), [len(path) - 1 for path in paths]]
        return (transformer.final_norm(ends) @ transformer.projection)[None]

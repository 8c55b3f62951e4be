"""What each tuner learns, and how that makes text features and a loss."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from open_clip.layers import QuickGELU
from torch import Tensor, nn
from torch.nn import functional as F

from clipviz.encode.backbone import Backbone
from clipviz.tuning.prompts import PromptEncoder
from clipviz.tuning.recipe import TuneRecipe
from clipviz.tuning.runs import HEAD_SHARE


class Words(NamedTuple):
    names: Sequence[str]
    anchors: Tensor  # their frozen unit features
    references: Tensor | None = None  # R x P x D: others, of which each step takes one for the tuner's own terms


class Learner(nn.Module):
    """CoOp and KgCoOp: one context for all classes."""

    fixed_words = ""  # between the context and the name

    def __init__(self, backbone: Backbone, recipe: TuneRecipe, template: str) -> None:
        super().__init__()
        start, self.scale = recipe.tuner.context, backbone.logit_scale
        tokens = backbone.tokenizer.encode(start) if isinstance(start, str) else []
        self.encoder = PromptEncoder(backbone, len(tokens) or int(start), self.ending(template), self.fixed_words)
        table = self.encoder.tower.token_embedding
        self.context = nn.Parameter(table[tokens].clone() if tokens else 0.02 * torch.randn(int(start), table.shape[1]))
        self.build(backbone.dimension, table.shape[1], len(recipe.base))

    def ending(self, template: str) -> str:
        return "."

    def build(self, features: int, width: int, classes: int) -> None:
        """Add the parameters other than the context."""

    def text(self, words: Words, images: Tensor) -> Tensor:
        """Raw features: 1 x P x D, or N x P x D where they depend on the image."""
        return self.encoder(words.names, self.context[None])

    def logits(self, images: Tensor, text: Tensor) -> Tensor:
        return self.scale * (F.normalize(images, dim=-1)[:, None] @ F.normalize(text, dim=-1).mT).squeeze(1)

    def loss(self, images: Tensor, labels: Tensor, text: Tensor) -> Tensor:
        return F.cross_entropy(self.logits(images, text), labels)

    def see(self, inputs: Tensor) -> Tensor:
        """Raw image features, N x D. Here the inputs are cached ones."""
        return inputs

    def own_terms(self, inputs: Tensor, images: Tensor, text: Tensor, references: Tensor) -> dict[str, Tensor]:
        """The tuner's own regularisers. `references` holds a frozen unit text feature for each base class."""
        return {}

    def head(self) -> dict[str, Tensor]:
        """`head_weights` and `head_bias` of a linear classifier on raw image features, if there is one."""
        return {}


class CoCoOp(Learner):
    def build(self, features: int, width: int, classes: int) -> None:
        hidden = max(1, features // 16)
        self.shift = nn.Sequential(nn.Linear(features, hidden), nn.ReLU(), nn.Linear(hidden, width))

    def text(self, words: Words, images: Tensor) -> Tensor:
        return self.encoder(words.names, self.context + self.shift(F.normalize(images, dim=-1))[:, None])


class TCP(Learner):
    def ending(self, template: str) -> str:
        return template.rpartition("{}")[2] or "."

    def build(self, features: int, width: int, classes: int) -> None:
        hidden, length = features // 4, len(self.context)
        self.insert = nn.Sequential(
            nn.Linear(features, hidden),
            QuickGELU(),
            nn.Linear(hidden, length * width),
            nn.Unflatten(1, (length, width)),
        )

    def text(self, words: Words, images: Tensor) -> Tensor:
        return self.encoder(words.names, self.context[None], self.insert(words.anchors))


class DePT(Learner):
    def build(self, features: int, width: int, classes: int) -> None:
        self.scales = nn.Parameter(torch.ones(2, 1, features))  # for images, then for texts
        self.shifts = nn.Parameter(torch.zeros(2, 1, features))
        self.classifier = nn.Linear(features, classes)

    def loss(self, images: Tensor, labels: Tensor, text: Tensor) -> Tensor:
        mapped = torch.stack([images, text[0, labels]]) * self.scales + self.shifts
        head_loss = F.cross_entropy(self.classifier(mapped.flatten(0, 1)), labels.repeat(2))
        return (1 - HEAD_SHARE) * super().loss(images, labels, text) + HEAD_SHARE * head_loss

    def head(self) -> dict[str, Tensor]:
        return {
            "head_weights": self.classifier.weight * self.scales[0],
            "head_bias": self.classifier(self.shifts[0, 0]),
        }


def drift(text: Tensor, anchors: Tensor) -> Tensor:
    """One minus the cosine to the frozen feature, for each word. Its mean is the loss of both KgCoOp and DOR."""
    return (1 - F.cosine_similarity(text, anchors[None], dim=-1)).mean(dim=0)

"""Learned prompts the plain way, on open_clip's own modules: 77 tokens a prompt, nothing shared."""

import open_clip
import torch


def plain_features(model, names, context, ending=".", inserted=None):
    length = len(context)
    tokens = open_clip.tokenize(["x " * length + name + ending for name in names])
    x = model.token_embedding(tokens)
    x = (
        torch.cat([x[:, :1], context.expand(len(names), -1, -1), x[:, 1 + length :]], dim=1)
        + model.positional_embedding
    )
    blocks = model.transformer.resblocks
    for depth, block in enumerate(blocks):
        if inserted is not None and depth == 2 * len(blocks) // 3:
            x = torch.cat([x[:, :1], inserted, x[:, 1 + length :]], dim=1)
        x = block(x, attn_mask=model.attn_mask)
    return model.ln_final(x)[range(len(names)), tokens.argmax(dim=1)] @ model.text_projection

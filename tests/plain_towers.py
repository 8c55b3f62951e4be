"""Learned prompts the plain way, on open_clip's own modules: 77 tokens a prompt, nothing shared."""

import open_clip
import torch


def plain_features(model, names, context, ending=".", inserted=None, deep=()):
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
        if 0 < depth <= len(deep):
            x = torch.cat([x[:, :1], deep[depth - 1].expand(len(x), -1, -1), x[:, 1 + length :]], dim=1)
        x = block(x, attn_mask=model.attn_mask)
    return model.ln_final(x)[range(len(names)), tokens.argmax(dim=1)] @ model.text_projection


def plain_image_features(model, pixels, prompts):
    visual, length = model.visual, len(prompts[0])
    patches = visual.conv1(pixels).flatten(2).transpose(1, 2)
    x = torch.cat([visual.class_embedding.expand(len(pixels), 1, -1), patches], dim=1) + visual.positional_embedding
    x = visual.ln_pre(torch.cat([x, prompts[0].expand(len(x), -1, -1)], dim=1))
    for depth, block in enumerate(visual.transformer.resblocks):
        if 0 < depth < len(prompts):
            x = torch.cat([x[:, :-length], prompts[depth].expand(len(x), -1, -1)], dim=1)
        x = block(x)
    return visual.ln_post(x[:, 0]) @ visual.proj

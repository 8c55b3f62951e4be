"""Many prompts as one sequence, with no padding and each shared prefix stored once.

Attention is causal, so a token's state depends only on the tokens before it. The prompts form a prefix tree, and each
node of the tree is computed once, attending to its ancestors.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Pack:
    """P prompts in T tokens."""

    prompts: list[int]  # P: indices into the prompts that were packed
    ends: list[int]  # P: where each prompt's last token is in the pack
    tokens: list[int]  # T: token ids
    positions: list[int]  # T: each token's position within its prompts
    parents: list[int]  # T: where the token before it is in the pack; -1 for a first token

    def visibility(self) -> np.ndarray:
        """T x T: true where the row's token attends to the column's."""
        visible = np.zeros((len(self.tokens),) * 2, dtype=bool)
        for node, parent in enumerate(self.parents):
            if parent >= 0:
                visible[node] = visible[parent]
            visible[node, node] = True
        return visible


def pack_prompts(prompts: Sequence[list[int]], max_tokens: int) -> Iterator[Pack]:
    """Cover the tokenised prompts with packs. A pack exceeds `max_tokens` only if a single prompt does."""
    pack = Pack([], [], [], [], [])
    path: list[int] = []  # where the previous prompt's tokens are in the pack
    # In sorted order, no earlier prompt shares a longer prefix than the previous one does.
    for index in sorted(range(len(prompts)), key=prompts.__getitem__):
        prompt = prompts[index]
        shared = 0
        while shared < min(len(path), len(prompt)) and pack.tokens[path[shared]] == prompt[shared]:
            shared += 1
        if pack.prompts and len(pack.tokens) + len(prompt) - shared > max_tokens:
            yield pack
            pack, shared = Pack([], [], [], [], []), 0
        del path[shared:]
        for position in range(shared, len(prompt)):
            pack.parents.append(path[-1] if path else -1)
            path.append(len(pack.tokens))
            pack.tokens.append(prompt[position])
            pack.positions.append(position)
        pack.prompts.append(index)
        pack.ends.append(path[-1])
    if pack.prompts:
        yield pack

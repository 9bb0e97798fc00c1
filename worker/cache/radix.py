"""A radix tree over token ids. The prefix tree and the planner are both built of its nodes.

Tokens are the bytes of an int32 array here, since Python slices, compares and hashes bytes faster than arrays.
"""

from collections.abc import Hashable
from typing import Self

TOKEN = 4


class Node:
    """A run of tokens. `end` is its last token's position plus one, and never changes, even if the node is split."""

    def __init__(self, parent: Self | None = None, key: Hashable = None, tokens: bytes = b"") -> None:
        self.parent, self.key, self.tokens = parent, key, tokens
        self.end: int = (parent.end if parent else 0) + len(tokens) // TOKEN
        self.children: dict[Hashable, Self] = {}
        if parent:
            parent.children[key] = self

    def child(self, key: Hashable, tokens: bytes = b"") -> Self:
        """The child under `key`, which is made if need be. It is shared whole or not at all, and never split."""
        return self.children.get((key,)) or type(self)(self, (key,), tokens)

    def insert(self, tokens: bytes) -> Self:
        """The node that ends `tokens` after this one. Nodes are added and split as needed."""
        node, at = self, 0
        while at < len(tokens):
            key = tokens[at : at + TOKEN]
            if not (child := node.children.get(key)):
                return type(self)(node, key, tokens[at:])
            if not tokens.startswith(child.tokens, at):
                child = child.split(common_bytes(child.tokens, tokens[at : at + len(child.tokens)]))
            node, at = child, at + len(child.tokens)
        return node

    def split(self, size: int) -> Self:
        """Moves its first `size` bytes into a new parent, and returns that."""
        upper = type(self)(self.parent, self.key, self.tokens[:size])
        self.parent, self.key, self.tokens = upper, self.tokens[size : size + TOKEN], self.tokens[size:]
        upper.children[self.key] = self
        return upper


def common_bytes(a: bytes, b: bytes) -> int:
    """The length of their common prefix of whole tokens."""
    size = min(len(a), len(b))
    differing = (int.from_bytes(a[:size]) ^ int.from_bytes(b[:size])).bit_length()
    return (size - -(-differing // 8)) // TOKEN * TOKEN

"""The prefix tree: the token ids of cached prefixes and of recent states, which shows where prompts branch.

It is a radix tree, and the planner builds its own of the same `Node`. Tokens are the bytes of an int32 array here,
since Python slices, compares and hashes bytes faster than arrays.
"""

from collections import OrderedDict
from collections.abc import Hashable
from typing import TYPE_CHECKING, NamedTuple, Self

from .spans import Span

if TYPE_CHECKING:
    from .policy import Entry

# The bytes of a token.
TOKEN = 4
# Of states that are not cached, the tree remembers the latest up to these limits.
_STATES, _TOKENS = 8192, 2**22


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


class Key(NamedTuple):
    """A state's tokens, and all else that its cached values depend on."""

    # The model, the patches and the salt. Each scope has a root of its own.
    scope: Hashable
    tokens: bytes
    # Whether a token's values depend on later tokens, so that the state is reused only whole.
    whole: bool

    def upto(self, length: int) -> "Key":
        return Key(self.scope, self.tokens[: TOKEN * length], self.whole)


class TreeNode(Node):
    # How many states have passed through it or ended at it.
    visits = 0
    # The latest span that stored its tokens. That span's blocks may have been freed since.
    span: Span | None = None
    # The cache's entry for the prefix that ends here.
    entry: "Entry | None" = None

    def split(self, size: int) -> Self:
        upper = super().split(size)
        upper.visits, upper.span = self.visits, self.span
        while upper.span and upper.span.first >= upper.end:
            upper.span = upper.span.parent
        return upper

    def path(self) -> list[Self]:
        """The nodes with tokens, from the root down to this one."""
        path, node = [], self
        while node and node.tokens:
            path.append(node)
            node = node.parent
        return path[::-1]


class PrefixTree:
    def __init__(self) -> None:
        self.top = TreeNode()
        self._recent: OrderedDict[TreeNode, None] = OrderedDict()
        self._tokens = 0

    def insert(self, key: Key) -> TreeNode:
        """The node at which a state ends. It stays for as long as it is recent or has an entry."""
        root = self.top.child(key.scope)
        node = root.child(key.tokens, key.tokens) if key.whole else root.insert(key.tokens)
        if node in self._recent:
            self._recent.move_to_end(node)
        else:
            self._recent[node], self._tokens = None, self._tokens + node.end
            self.forget(_STATES, _TOKENS)
        return node

    def forget(self, states: int = 0, tokens: int = 0) -> None:
        """Drops the oldest states, down to these limits."""
        while len(self._recent) > states or (self._tokens > tokens and len(self._recent) > 1):
            node, _ = self._recent.popitem(last=False)
            self._tokens -= node.end
            self.prune(node)

    def prune(self, node: TreeNode) -> None:
        """Removes a node that nothing needs, and then its ancestors likewise."""
        while (parent := node.parent) and not (node.entry or node in self._recent):
            if node.children:
                if node.tokens and len(node.children) == 1:
                    (child,) = node.children.values()
                    child.parent, child.key, child.tokens = parent, node.key, node.tokens + child.tokens
                    parent.children[node.key] = child
                return
            del parent.children[node.key]
            node = parent

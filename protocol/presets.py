"""The names that `_opt` takes: patches, and presets of them."""

from collections.abc import Iterable, Sequence

# On under every preset but `reference`.
BASE = frozenset({"fast_attention", "fast_delta", "fast_experts"})
_FUSED = {"fastconv", "compile_norm", "miner_ba", "fused_gate", "fused_mlp", "fused_rope", "long_attention"}
EXACT = BASE | _FUSED | {"state_once", "longcache", "graph"}
PATCHES = EXACT | {"sparse"}


def _with_needs(patches: Iterable[str]) -> frozenset[str]:
    """Graphs are captured with every kernel, so `graph` brings them along; `sparse` works on a shared state."""
    named = BASE.union(patches)
    named |= {"longcache"} if "sparse" in named else set()
    return named | _FUSED if "graph" in named else named


_FAST_ALL = BASE | {"fastconv", "compile_norm", "miner_ba", "state_once"}
PRESETS: dict[str, frozenset[str]] = {
    "reference": frozenset(),
    "plain": BASE,
    "best": EXACT,
    "fastconv_state_once": BASE | {"fastconv", "state_once"},
    "fastconv_longcache": BASE | {"fastconv", "longcache"},
    "fast_all": _FAST_ALL,
    "fast_all_longcache": _FAST_ALL | {"longcache"},
    **{patch: _with_needs([patch]) for patch in sorted(PATCHES)},
}


def resolve(opt: str | Sequence[str]) -> frozenset[str]:
    """The patches that a preset, or a list of patch names, asks for."""
    if isinstance(opt, str):
        if opt not in PRESETS:
            raise ValueError(f"unknown preset {opt!r}; use one of {', '.join(PRESETS)}")
        return PRESETS[opt]
    if unknown := set(opt) - PATCHES:
        raise ValueError(f"unknown patch {min(unknown)!r}; use any of {', '.join(sorted(PATCHES))}")
    return _with_needs(opt)

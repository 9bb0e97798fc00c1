"""`--config FILE`: YAML that gives a command's options their defaults."""

from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml

from ..errors import StartupError

_MOST_BYTES = 2**20


def read_config(path: Path, parameters: Iterable[Any]) -> dict[str, Any]:
    """The file's values, by the names of the command's `parameters`.

    Each value stays the text that was typed, so the command converts and checks it as it does a flag's.
    """
    options = {
        flag[2:]: parameter
        for parameter in parameters
        for flag in parameter.opts
        if flag.startswith("--") and flag != "--config"
    }
    values = {}
    for key, node in _entries(path):
        name, where = str(key.value).removeprefix("--").replace("_", "-"), f"{path}, line {key.start_mark.line + 1}"
        if not (option := options.get(name)):
            meant = get_close_matches(name[:64], options, 1, cutoff=0.75)
            advice = f"did you mean {meant[0]!r}?" if meant else "this command's --help lists its options"
            raise StartupError(f"{where}: unknown key {key.value!r}; {advice}")
        if option.name in values:
            raise StartupError(f"{where}: {name} is set twice; keep one")
        items = node.value if option.multiple and isinstance(node, yaml.SequenceNode) else [node]
        if not all(isinstance(item, yaml.ScalarNode) for item in items):
            raise StartupError(f"{where}: {name} takes one value, as you would type it after --{name}")
        texts = [item.value for item in items if not item.tag.endswith(":null")]
        values[option.name] = None if not texts else texts if option.multiple else texts[0]
    return {name: value for name, value in values.items() if value is not None}


def _entries(path: Path) -> list[tuple[yaml.Node, yaml.Node]]:
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
        if len(data) > _MOST_BYTES:
            raise StartupError(f"--config: {path} is over {_MOST_BYTES} bytes, so it is not a config file")
        root = yaml.compose(data, yaml.SafeLoader)
    except OSError as error:
        raise StartupError(f"--config: cannot read {path}: {error.strerror}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise StartupError(f"--config: {path} is not YAML: {' '.join(str(error).split())}") from None
    if root is None:
        return []
    if not (isinstance(root, yaml.MappingNode) and all(isinstance(key, yaml.ScalarNode) for key, _ in root.value)):
        raise StartupError(f"--config: {path} must hold lines such as `target: path/to/model`")
    return root.value

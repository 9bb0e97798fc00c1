"""How an option of a request is declared.

An option is a field whose name on the wire starts with an underscore. Its one declaration also makes it a Python
argument, a field of the HTTP routes, a column of a table and, if it names one, a flag.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

from pydantic import Field
from pydantic.fields import FieldInfo

from .. import presets


@dataclass(frozen=True)
class Option:
    # What runs and calibrations record for a value. None if the option changes probabilities by rounding at most.
    record: Callable[[Any], Any] | None
    # The flag that sets it for every row of a file. One that ends in `-file` takes the file that holds the value.
    flag: str | None


def option(
    name: str, default: Any, help: str, *, record: Callable[[Any], Any] | None, flag: str | None = None, **bounds: Any
) -> Any:
    field = Field(default, alias=name, description=help, **bounds)
    field.metadata.append(Option(record, flag))
    return field


def option_of(field: FieldInfo) -> Option | None:
    return next((each for each in field.metadata if isinstance(each, Option)), None)


def as_given(value: Any) -> Any:
    return value


@functools.lru_cache(16)
def as_digest(text: str | None) -> str | None:
    """Requests that repeat a text hold the same string (see `Validator`), so a hit does not read it."""
    return f"sha256:{sha256(text.encode()).hexdigest()[:16]}" if text else None


def inexact_patches(opt: str | list[str]) -> str | None:
    return "+".join(sorted(presets.resolve(opt) - presets.EXACT)) or None

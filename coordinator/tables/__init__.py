"""Files of requests and of results. Whatever is wrong with one as a whole is found before the models load."""

from .rows import Row
from .source import Source

__all__ = ["Row", "Source"]

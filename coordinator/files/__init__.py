"""Files of requests and of results. Whatever is wrong with one as a whole is found before the models load."""

from .paths import check_output
from .rows import Row, Source

__all__ = ["Row", "Source", "check_output"]

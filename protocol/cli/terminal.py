"""Users' text on a terminal."""


def printable(text: str) -> str:
    """The text with escape codes and other control characters spelled out, so that a terminal does not obey them."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)

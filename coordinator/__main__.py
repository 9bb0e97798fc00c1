"""`python -m duoscore.coordinator` is `duoscore`."""

from .cli import main

main()

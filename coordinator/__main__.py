"""`python -m duoscore.coordinator` is `duoscore`."""

from .commands.cli import main

main()

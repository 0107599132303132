"""`python -m stagewatch`."""

from .cli.main import main

main()

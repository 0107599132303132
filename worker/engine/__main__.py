"""One rank of the built-in trainer: `torchrun -m stagewatch.worker.engine`."""

import sys

from .rank import main

sys.exit(main())

"""What the fork server imports, so that no rank or server has to."""

from stagewatch.imports import lasting_imports

with lasting_imports():
    import pytest  # noqa: F401

    import stagewatch.cli.main
    import stagewatch.service.serving
    import stagewatch.worker.engine.loop
    import stagewatch.worker.engine.optimizer.deepspeed_zero  # noqa: F401
    import tests.engine.harness  # noqa: F401

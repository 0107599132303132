"""CPU time of the text readers on garbage as it grows: `python -m benchmarks.parsers`."""

import argparse
import time
from contextlib import suppress

from stagewatch.errors import StagewatchError
from tests.diagnosis.parsing.garbage import REPEATED, repeated
from tests.diagnosis.parsing.texts import report_on

GROWTH = 10


def seconds(text: str) -> float:
    started = time.process_time()
    with suppress(StagewatchError):
        report_on(text)
    return time.process_time() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=100_000, help="characters of the smaller text")
    size = parser.parse_args().size
    print(f"| Repeated | {size:,} characters, s | {GROWTH * size:,} characters, s | Ratio |")
    print("|---|--:|--:|--:|")
    for unit in REPEATED:
        small, large = (seconds(repeated(unit, length)) for length in (size, GROWTH * size))
        print(f"| `{unit!a}` | {small:.4f} | {large:.4f} | {large / small:.1f} |")


if __name__ == "__main__":
    main()

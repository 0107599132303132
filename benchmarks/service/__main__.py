"""Measures the server.

python -m benchmarks.service peer      ingest and charts, beside MLflow's tracking server
python -m benchmarks.service fleet     512 simulated workers of 8 ranks
python -m benchmarks.service growth    time and memory at ten times the runs, steps and log lines
"""

import argparse

from rich.console import Console

from . import fleet, growth, peer

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("part", choices=["peer", "fleet", "growth"])
parser.add_argument("--workers", type=int, default=512)
parser.add_argument("--nodes", type=int, default=8, help="workers in each of the fleet's runs")
parser.add_argument("--seconds", type=float, default=45, help="of the fleet, once started")
options = parser.parse_args()

if options.part == "fleet":
    table = fleet.measure(options.workers, options.nodes, options.seconds)
else:
    table = peer.measure() if options.part == "peer" else growth.measure()
Console(width=110).print(table)

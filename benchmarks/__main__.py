"""Times each backbone beside stock transformers, and the rest of the pipeline at two sizes.

A GPU runs the published sizes with random weights, by the wall clock. A CPU runs narrow models on one thread, by CPU
time. Nothing is downloaded.
"""

import argparse
import os
from pathlib import Path

parser = argparse.ArgumentParser("make bench ARGS=...", description=__doc__)
parser.add_argument("only", nargs="*", metavar="CASE", help="run the cases whose names hold one of these words")
parser.add_argument("--list", action="store_true", help="name the cases")
parser.add_argument("--minutes", type=float, default=7, help="start no case after this long (default: 7)")
parser.add_argument("--narrow", action="store_true", help="narrow models on a GPU too")
parser.add_argument("--compile", action="store_true", help="compile on a CPU too")
parser.add_argument("--json", type=Path, help="also write the rows to this file")
parser.add_argument("--prime", action="store_true", help=argparse.SUPPRESS)
options = parser.parse_args()
os.environ |= {"HF_HUB_OFFLINE": "1", "TQDM_DISABLE": "1", "TRANSFORMERS_VERBOSITY": "error"}

from benchmarks.runner import main  # noqa: E402  # after the options, so that --help is quick

main(options)

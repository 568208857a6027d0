"""`make gpu-check`: the one thing to run on a new GPU.

It trains Qwen3-VL-4B's shapes with random weights through `lightning fit`, in full and with LoRA, then exports and
serves. It checks the fast path against the plain one, and sets memory beside the plan and speed beside stock
transformers. Nothing is downloaded. Each step has a process and a deadline of its own, so a failure or a hang costs
only that step.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

# The share of the time by which each step is to have ended. What one leaves over goes to the next.
DEADLINES = {"prepare": 0.30, "stock": 0.43, "full": 0.60, "lora": 0.82, "serve": 1.0}
SPARE = 5  # seconds, for deleting the weights
TAIL = 3000  # characters of a failed step's log


def main() -> None:
    parser = argparse.ArgumentParser("make gpu-check ARGS=...", description=__doc__)
    parser.add_argument("--json", type=Path, default=Path("runs/gpu-check.json"), help="default: %(default)s")
    parser.add_argument("--minutes", type=float, default=8, help="the time limit (default: %(default)s)")
    parser.add_argument("--small", action="store_true", help="narrow models, which a CPU can run")
    options = parser.parse_args()
    start, seconds = time.monotonic(), 60 * options.minutes - SPARE
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    report: dict[str, Any] = {"kind": "gpu-check", "version": 1, "small": options.small, "steps": {}}
    options.json.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix="gpu-check-", dir=options.json.parent) as folder:  # /tmp may be too small
        for name, share in DEADLINES.items():
            step = report["steps"][name] = _run(name, Path(folder).resolve(), options.small, start + share * seconds)
            print(f"{name}: {json.dumps({key: step[key] for key in step if key != 'log'})}", flush=True)
            print(step.get("log", ""), end="", file=sys.stderr)
            statuses = [step["status"] for step in report["steps"].values()]
            report["passed"] = len(statuses) == len(DEADLINES) and set(statuses) <= {"passed", "does not fit"}
            report["seconds"] = round(time.monotonic() - start)
            options.json.write_text(json.dumps(report, indent=2) + "\n")
    print(f"{'Passed' if report['passed'] else 'Failed'} in {report['seconds']} s. See {options.json}")
    sys.exit(not report["passed"])


def _run(name: str, folder: Path, small: bool, deadline: float) -> dict[str, Any]:
    began, log, result = time.monotonic(), folder / f"{name}.log", folder / f"{name}.json"
    command = [sys.executable, "-m", "benchmarks.gpu_steps", name, str(folder), str(deadline), *["small"] * small]
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "TQDM_DISABLE": "1", "PYTHONUNBUFFERED": "1"}
    with log.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, env=offline, start_new_session=True)
    try:
        status = "failed" if process.wait(max(0, deadline - began)) else "passed"
    except subprocess.TimeoutExpired:
        status = "out of time"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with its ranks, loaders, compilers and server
        process.wait()
    step = {"status": status, "seconds": round(time.monotonic() - began)}
    step |= json.loads(result.read_text()) if result.exists() else {}
    return step if status == "passed" else step | {"status": status, "log": log.read_text(errors="replace")[-TAIL:]}


if __name__ == "__main__":
    main()

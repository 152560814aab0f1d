"""`make gpu-check`: the GPU tests, compute-sanitizer, the speed rows and the benchmark, into one JSON file."""

import json
import subprocess
import sys
import time
from pathlib import Path

PYTEST = [sys.executable, "-m", "pytest", "-q", "tests/gpu/test_cuda.py"]
SANITIZER = ["compute-sanitizer", "--error-exitcode", "1"]
BENCH = [sys.executable, "-m", "tierstore", "bench", "--device", "cuda", "--tiers", "hbm,dram", "--json"]
STEPS = {  # The command, and its limit in seconds
    "tests": (PYTEST, 120),
    "rows": ([sys.executable, "-m", "tests.gpu.rows"], 180),
    "bench": ([*BENCH, "--tokens", "1k,4k", "--samples", "20"], 60),
    "sanitizer": ([*SANITIZER, *PYTEST, "-k", "test_kernel"], 60),
}


def step(command, seconds):
    start = time.monotonic()
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=seconds)
    except (OSError, subprocess.TimeoutExpired) as error:
        return {"passed": False, "output": str(error)}
    passed = done.returncode == 0
    output = json.loads(done.stdout) if passed and done.stdout.startswith("{") else (done.stdout + done.stderr)[-8000:]
    return {"passed": passed, "seconds": round(time.monotonic() - start, 1), "output": output}


def main(file):
    from tests.gpu.test_cuda import REASON

    if REASON:
        sys.exit(f"gpu-check needs a GPU: {REASON}")
    results = {}
    for name, (command, seconds) in STEPS.items():
        results[name] = step(command, seconds)
        print(name, "passed" if results[name]["passed"] else f"FAILED\n{results[name]['output']}", flush=True)
        Path(file).write_text(json.dumps(results, indent=2))
    sys.exit(not all(result["passed"] for result in results.values()))


if __name__ == "__main__":
    main(sys.argv[1])

"""Print the seconds and peak bytes of a command: stopwatch.py TIMEOUT COMMAND...

It is a small process of its own because a child's peak memory starts at that of its parent.
"""

import resource
import subprocess
import sys
import time

if __name__ == "__main__":
    start = time.perf_counter()
    try:
        # With pipes the end is noticed at once; without, a timeout makes Python poll for it.
        done = subprocess.run(sys.argv[2:], capture_output=True, timeout=float(sys.argv[1]))
    except subprocess.TimeoutExpired:
        sys.exit(f"over {sys.argv[1]} s")
    seconds = time.perf_counter() - start
    if done.returncode:
        sys.exit(done.stderr.decode(errors="replace").strip() or f"exit code {done.returncode}")
    print(seconds, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))

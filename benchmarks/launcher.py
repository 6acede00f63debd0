"""Run a command, and print its process id and then its seconds and peak memory, as lines of JSON.

Linux starts a process's peak at its parent's size, so the parent has to be as small as this one.
"""

import json
import os
import subprocess
import sys
import time


def main() -> None:
    began = time.perf_counter()
    process = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL)
    print(process.pid, flush=True)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - began
    print(json.dumps({"seconds": seconds, "peak_bytes": usage.ru_maxrss * 1024}))
    sys.exit(status != 0)


if __name__ == "__main__":
    main()

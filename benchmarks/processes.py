"""Timing a fresh Python process."""

import os
import subprocess
import sys
import tempfile
import time


def run(*commands):
    """Seconds for all the commands, and the peak memory of the largest process in GB."""
    started, peak = time.perf_counter(), 0
    for command in commands:
        with tempfile.TemporaryFile() as log:
            process = subprocess.Popen([sys.executable, *map(str, command)], stdout=log, stderr=log)
            _, status, usage = os.wait4(process.pid, 0)
            if status:
                log.seek(0)
                sys.exit(log.read().decode())
        peak = max(peak, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
    return time.perf_counter() - started, peak / 1e9


def print_row(name, cells):
    print(f"| {name} |", " | ".join(cells), "|", flush=True)

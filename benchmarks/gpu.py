"""Run the CUDA tests and timings offline, and print a Markdown report for docs/performance.md."""

import argparse
import subprocess
import sys
import warnings
from pathlib import Path

import multiplicity
import torch


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run a tiny version on the CPU, to test this script")
    rehearse = parser.parse_args().rehearse
    if not (rehearse or torch.cuda.is_available()):
        sys.exit("torch finds no GPU, so there is nothing to measure")
    warnings.simplefilter("ignore")
    files = sorted(Path(__file__).parents[1].glob("tests/test_*.py"))  # the others need libraries that may be missing
    command = [sys.executable, "-m", "pytest", "-q", "-m", "cuda"]
    command += [file for file in files if "mark.cuda" in file.read_text("utf-8")]
    tests = subprocess.run(command, capture_output=True, text=True)
    views, rows = 2 if rehearse else 50, []
    for count, ours, theirs in ((1, 4, 4), (views, 2, 1)) if rehearse else ((1, 64, 64), (views, 16, 8)):
        seconds, peers = multiplicity.compare(count, ours, theirs, 1 if rehearse else 3)
        peer = min(peers, key=peers.get)
        times = f"{1000 * seconds:.2f} ms | {peer}: {1000 * peers[peer]:.2f} ms"
        rows.append(f"| One clipped ResNet-18 gradient, {count} views | {times} |")
    hardware = "a CPU, as a rehearsal" if rehearse else torch.cuda.get_device_name()
    print(f"\nOn {hardware}, with torch {torch.__version__}. CUDA tests: {tests.stdout.splitlines()[-1]}.\n")
    print("| Job | Ours | Fastest peer |", "|---|---|---|", *rows, sep="\n")
    if tests.returncode:
        sys.exit(tests.stdout)


if __name__ == "__main__":
    main()

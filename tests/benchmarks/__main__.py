"""python -m tests.benchmarks [TOPIC ...]: our figure, the peer's and the ratio. Exits 1 if a target is missed."""

import argparse
import importlib
import subprocess
import sys
from pathlib import Path

from runner.devices.detect import find_kind

TOPICS = sorted(path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py"))


def line(comparison):
    text = f"{comparison.what:<64} ours {comparison.ours:>9.4g} {comparison.unit}"
    if comparison.peer is not None:
        text += f"  {comparison.peer_name} {comparison.peer:.4g} {comparison.unit}  ratio {comparison.ratio:.2f}"
    if comparison.floor is not None:
        ours, peer = (figure - comparison.floor for figure in (comparison.ours, comparison.peer))
        text += f"  above the floor of {comparison.floor:.3g}: {ours:.2f} against {peer:.2f}"
    if comparison.target is not None:
        text += f"  target {comparison.target:g}: {'met' if comparison.is_met else 'MISSED'}"
    return text


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("topics", nargs="*", metavar="TOPIC", help=", ".join(TOPICS))
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()
    if unknown := set(args.topics) - set(TOPICS):
        parser.error(f"no such topic: {', '.join(unknown)}")
    if len(args.topics) != 1:
        # A process a topic, so that none warms a cache or holds memory for the next.
        command = [sys.executable, "-m", "tests.benchmarks", "--device", args.device]
        return max(abs(subprocess.run([*command, topic]).returncode) for topic in args.topics or TOPICS)
    kind = find_kind(args.device).kind if args.device == "auto" else args.device
    print(f"== {args.topics[0]} on {kind}", flush=True)
    missed = False
    for comparison in importlib.import_module(f"tests.benchmarks.bench_{args.topics[0]}").measure(kind):
        print(line(comparison), flush=True)
        missed |= comparison.is_met is False
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())

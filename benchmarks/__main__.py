"""Time every public call beside a peer: ``python -m benchmarks [group ...] [-k text]``."""

import argparse
import json
import logging
import runpy
import statistics
import subprocess
import sys

from benchmarks import exact, harness, models, sampling, series, small, spellings, workflow  # noqa: F401

COLUMNS = ["Work", "First call", "Later", "Peak MB", "Peer", "Its time", "Ratio", "Agree"]


def duration(seconds):
    for unit, size in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= size or unit == "µs":
            return f"{seconds / size:.3g} {unit}"


def cells(result):
    sizes = ["" if worth == 1 else f", ESS {worth:.0f}" for worth in result["worth"]]
    return [
        duration(result["first"]),
        duration(result["later"]) + sizes[0],
        "" if result["megabytes"] is None else f"{result['megabytes']:.0f}",
        result["peer"],
        duration(result["peer_seconds"]) + sizes[1],
        f"{result['ratio']:,.0f}" if result["ratio"] >= 10 else f"{result['ratio']:.2g}",
        {True: "yes", False: "**no**", None: ""}.get(result["agree"], result["agree"]),
    ]


def report(group, text):
    """Print a group's table, and return whether every row ran and agreed."""
    print(f"\n### {group}\n\n| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|", flush=True)
    results = []
    for name in (name for name in harness.CASES[group] if text in name):
        command = [sys.executable, "-m", "benchmarks", *sys.argv[1:], "--row", group, name]
        output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        results.append(json.loads(output.splitlines()[-1]))
        print(f"| {' | '.join([name, *cells(results[-1])])} |", flush=True)
    if group == "scales" and results:
        print(f"\nGeometric mean: {statistics.geometric_mean(r['ratio'] for r in results):.0f}")
    return all(result["agree"] is not False for result in results)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", choices=list(harness.CASES), default=None)
    parser.add_argument("-k", default="", help="only the rows whose names hold this text")
    parser.add_argument("--models", help="a file whose functions replace those of models.py")
    parser.add_argument("--row", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.row:
        agreed = [report(group, options.k) for group in options.groups or harness.CASES]
        sys.exit(not all(agreed))
    logging.disable(logging.ERROR)
    if options.models:
        replacements = runpy.run_path(options.models)
        vars(models).update({k: v for k, v in replacements.items() if not k.startswith("__")})
    group, name = options.row
    print(json.dumps(harness.run(harness.CASES[group][name]())))


main()

"""Time every public call beside a peer: ``python -m benchmarks [group ...] [-k text]``."""

import argparse
import json
import logging
import runpy
import statistics
import subprocess
import sys

from benchmarks import exact, extras, harness, models, sampling, series, small, spellings, workflow  # noqa: F401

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
        " / ".join(f"{size / 1e6:.0f}" for size in result["bytes"]),
        result["peer"],
        duration(result["peer_seconds"]) + sizes[1],
        f"{result['ratio']:,.0f}" if result["ratio"] >= 10 else f"{result['ratio']:.2g}",
        {True: "yes", False: "**no**", None: ""}.get(result["agree"], result["agree"]),
    ]


def report(group, text):
    """Print a group's table, and return its results."""
    print(f"\n### {group}\n\n| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|", flush=True)
    results = []
    for name in (name for name in harness.CASES[group] if text in name):
        command = [sys.executable, "-m", "benchmarks", *sys.argv[1:], "--row", group, name]
        output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        results.append(json.loads(output.splitlines()[-1]))
        print(f"| {' | '.join([name, *cells(results[-1])])} |", flush=True)
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", choices=list(harness.CASES), default=None)
    parser.add_argument("-k", default="", help="only the rows whose names hold this text")
    parser.add_argument("--models", help="a file whose functions replace those of models.py")
    parser.add_argument("--row", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.row:
        results = {group: report(group, options.k) for group in options.groups or harness.CASES}
        if not options.k and results.keys() >= set(sampling.HEADLINE):
            ratios = [row["ratio"] for group in sampling.HEADLINE for row in results[group]]
            print(
                f"\nGeometric mean of {sampling.HEADLINE}: {statistics.geometric_mean(ratios):.0f}"
            )
        sys.exit(any(row["agree"] is False for rows in results.values() for row in rows))
    logging.disable(logging.ERROR)
    if options.models:
        replacements = runpy.run_path(options.models)
        vars(models).update({k: v for k, v in replacements.items() if not k.startswith("__")})
    group, name = options.row
    print(json.dumps(harness.run(harness.CASES[group][name]())))


main()

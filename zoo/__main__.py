"""Run the cases under stepscope, and print how well it diagnoses them."""

import argparse
import contextlib
import os
import re
import signal
import sys
import tempfile
from pathlib import Path


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def pattern(text):
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def make_parser():
    parser = argparse.ArgumentParser(prog="python -m zoo", description=__doc__)
    add = parser.add_argument
    add("--seeds", type=positive, default=3, metavar="N", help="run each case on N seeds (default: 3)")
    add("--jobs", type=positive, default=2, metavar="N", help="runs at a time (default: 2)")
    add("--only", type=pattern, default="", metavar="PATTERN", help="a regular expression for a case's name or group")
    add("--short", action="store_const", const=1, dest="seeds", help="one seed")
    add("--verbose", action="store_true", help="print each run, with its curve and all of its findings")
    add("--keep", type=Path, metavar="DIR", help="keep the runs in this new or empty folder")
    return parser


def main():
    parser = make_parser()
    options = parser.parse_args()
    if options.keep and options.keep.exists() and (not options.keep.is_dir() or any(options.keep.iterdir())):
        parser.error(f"{options.keep} is not an empty folder")
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # So that the runs are ended too.

    os.environ["OMP_NUM_THREADS"] = "1"  # It is read when torch is imported.
    from zoo import score, trial
    from zoo.cases import CASES

    trials = [
        trial.Trial(case, faulty, seed)
        for case in CASES
        if options.only.search(case.name) or options.only.fullmatch(case.group)
        for faulty in ([True, False] if case.causes else [False])
        for seed in range(options.seeds)
    ]
    if not trials:
        parser.error(f"no case matches {options.only.pattern!r}")

    verdicts = []
    with tempfile.TemporaryDirectory(prefix="zoo-") as scratch:
        root = (options.keep or Path(scratch)).absolute()
        root.mkdir(parents=True, exist_ok=True)
        with contextlib.closing(trial.run_all(trials, root, options.jobs)) as finished:
            for done, result in finished:
                verdicts.append(verdict := score.Verdict(done, result))
                if options.verbose:
                    print((verdict.complaint or f"{'ok':13}{done.name}") + verdict.account, flush=True)
                elif verdict.complaint:
                    print(verdict.complaint, flush=True)

    print(f"\n{score.table(verdicts)}\n")
    shortfalls = score.shortfalls(verdicts)
    print(f"Failed. {'; '.join(shortfalls)}" if shortfalls else "Passed.")
    return 1 if shortfalls else 0


if __name__ == "__main__":
    sys.exit(main())

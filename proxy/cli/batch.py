"""`rotator batch`: sends a file of requests, and writes a file of their replies."""

import argparse
import sys
from math import inf
from pathlib import Path

from proxy.cli import job
from proxy.cli.progress import cost, counted
from proxy.cli.table import printable
from rotator import ConfigError
from rotator.jobs.batch import REPEATED_ID, BatchWork, output_line, read_answers, read_requests
from rotator.jobs.ledger import Ledger
from rotator.jobs.readers.streams import name_of
from rotator.jobs.writers import write_json_lines

MAX_CONCURRENCY = 10_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="requests in OpenAI's batch format; - for standard input")
    add("--out", required=True, type=Path, help="the JSON Lines file to write, one line for each request")
    add("--concurrency", type=int, default=200, metavar="N", help="most requests under way at once (default: 200)")
    add(
        "--max-wait",
        type=job.seconds,
        default=inf,
        metavar="SECONDS",
        help="longest wait for quota (default: no limit)",
    )
    job.add_encoding(parser)


def run(args: argparse.Namespace) -> int:
    """Runs the batch. Returns 1 if no row was answered or a rerun could answer more, and 0 once the job is done."""
    if not 1 <= args.concurrency <= MAX_CONCURRENCY:
        raise ConfigError(f"--concurrency must be from 1 to {MAX_CONCURRENCY}.")
    settings = args.settings
    with job.locked(args.out), job.open_ledger(args.out, {"job": "batch"}) as ledger:
        ledger.load_rows(counted(read_requests(args.file, args.encoding, int(settings.max_body_mb * 2**20))))
        _check(ledger, name_of(args.file))
        ledger.refuse_repeated_ids(REPEATED_ID)
        if args.out.exists():
            _resume_from(args.out, ledger)
        ledger.plan()
        work = BatchWork(args.concurrency, args.max_wait)
        ending = job.run_job(ledger, work, settings, min(args.max_wait, settings.max_wait))
        if ending.signal:
            return job.interrupted(ledger, ending.signal)
        for model, error in ending.given_up.items():
            ledger.give_up(model, error)
        return _write(args.out, ledger)


def _check(ledger: Ledger, name: str) -> None:
    """Raises ConfigError if the input has no readable request. A few bad rows only become error rows."""
    if not ledger.count_rows():
        raise ConfigError(f"{name} has no requests.")
    if ledger.count_unreadable() == ledger.count_rows():
        first = next(ledger.finished())
        raise ConfigError(printable(f"{name} has no request in OpenAI's batch format. At {first.place}, {first.error}"))


def _resume_from(out: Path, ledger: Ledger) -> None:
    """Loads the answers in an existing output. Raises ConfigError if overwriting it would lose anything."""
    try:
        ledger.take_back(read_answers(out))
    except ValueError:
        raise job.already_exists(out, ", and holds something other than answers to these requests") from None


def _write(out: Path, ledger: Ledger) -> int:
    """Writes the output, prints a summary, and returns the exit status."""
    write_json_lines(out, map(output_line, ledger.finished()))
    rows, answered, left, spent = ledger.count_rows(), ledger.count_answered(), ledger.count_left(), ledger.spent()
    ledger.complete = not left
    print(f"Wrote {out}: {answered} answered, {rows - answered} failed, {spent.tokens} tokens, {cost(spent)}.")
    if left:
        _advise(f"{left} of the failures may pass, such as that of {ledger.first_failure()}", "to try them again")
    elif answered < rows:
        first = next(row for row in ledger.finished() if row.error)
        _advise(
            f"The first failure is at {first.place}: {first.error}",
            "once the failed rows are mended, to send only those",
        )
    return 1 if left or not answered else 0


def _advise(failures: str, purpose: str) -> None:
    print(printable(f"rotator: {failures.rstrip('.')}. Run the same command {purpose}."), file=sys.stderr)

"""`rotator embed`: embeds the texts of a file or folder, and writes an array of vectors."""

import argparse
from collections.abc import Iterator
from pathlib import Path

from proxy.cli import job
from proxy.cli.progress import cost, counted, duration
from proxy.cli.table import printable
from rotator import ConfigError, RateLimitError, RotatorError
from rotator.jobs.embed import EmbedWork, ids_path, is_parquet, pinned, saved_width, skipped_path, write_vectors
from rotator.jobs.ledger import Ledger
from rotator.jobs.parquet import load_pyarrow
from rotator.jobs.readers.records import Reading
from rotator.jobs.readers.streams import name_of
from rotator.jobs.readers.texts import FORMATS, is_folder, is_pipe, read_texts, refuse_table_as_lines
from rotator.jobs.rows import Row
from rotator.jobs.upgrade import upgrade

# This is long because texts that wait in the pool's queue are sent in full batches, which saves scarce quota.
MAX_QUEUE_SECONDS = 3600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="text, CSV, TSV, JSON or Parquet; a folder; - for standard input")
    add("--model", required=True, help="for example local/Xenova/all-MiniLM-L6-v2")
    add("--out", required=True, type=Path, help="the .npy or .parquet file to write, one row for each record")
    add("--field", help="the column or field to embed (default: text); with --no-header, its number from 1")
    add("--id-field", help="a column or field to carry into the output")
    add("--format", choices=FORMATS, type=str.lower, help="what FILE is, if its name does not say")
    job.add_encoding(parser)
    add("--header", action=argparse.BooleanOptionalAction, help="whether the CSV or TSV has a row of column names")
    add("--no-quotes", action="store_true", help="quotes in the CSV or TSV are plain text")
    add("--skip-bad", action="store_true", help="list the rows that cannot be embedded in a file, and go on")
    add("--dimensions", type=int, help="the width of the vectors, if the model can shorten them")
    add("--input-type", help="for example query or document, if the provider tells them apart")
    add("--prompt-name", help="one of the model's named prompts")
    add("--max-wait", type=job.seconds, default=300, metavar="SECONDS", help="longest wait for a key (default: 300)")


def run(args: argparse.Namespace) -> int:
    names = ("model", "dimensions", "input_type", "prompt_name")
    parameters = {name: value for name in names if (value := getattr(args, name)) is not None}
    if is_parquet(args.out):
        load_pyarrow()  # if it is missing, fail before anything is paid for
    with job.locked(args.out):
        if args.out.exists():
            raise job.already_exists(args.out)
        if not Path(f"{args.out}.partial").exists():  # a job that is being resumed skips this check
            refuse_table_as_lines(args.file, _reading(args))
        identity = pinned(parameters, args.settings)
        upgrade(args.out, identity, None if is_pipe(args.file) else _rows(args))
        with job.open_ledger(args.out, identity) as ledger:
            ledger.load_rows(counted(_rows(args)))
            if not ledger.count_rows():
                raise ConfigError(f"{name_of(args.file)} has no texts.")
            ledger.plan()
            work = EmbedWork(
                parameters,
                saved_width(ledger),
                skip_bad=args.skip_bad,
                max_wait=args.max_wait,
                drain_timeout=args.settings.drain_timeout,
            )
            ending = job.run_job(ledger, work, args.settings, min(args.max_wait, MAX_QUEUE_SECONDS))
            if ending.signal:
                return job.interrupted(ledger, ending.signal)
            if error := _failure(ending, ledger, name_of(args.file)):
                raise error
            _write(args, ledger)
    return 0


def _reading(args: argparse.Namespace) -> Reading:
    return Reading(args.format, args.field, args.id_field, args.encoding, not args.no_quotes, args.header)


def _rows(args: argparse.Namespace) -> Iterator[Row]:
    """Yields the input's rows, and raises ConfigError at a bad one unless --skip-bad was given.

    All rows are read before any is sent, so a bad one is found before anything is paid for.
    """
    for row in read_texts(args.file, _reading(args), args.model, args.out):
        if row.problem and not args.skip_bad:
            problem = f"{name_of(args.file)}, {row.place}: {row.problem}"
            raise ConfigError(printable(f"{problem} To go on without such rows, give --skip-bad."))
        yield row


def _failure(ending: job.JobEnd, ledger: Ledger, name: str) -> RotatorError | None:
    """Returns an error that says why the output cannot be written yet and what to do, or None if it can be."""
    if ending.error and ending.error.place:
        advice = "Mend that line, then run the same command to resume, or add --skip-bad."
        return _explained(f"{name}, {ending.error.place}: {ending.error.error}", ledger, advice)
    error = ending.error.error if ending.error else next(iter(ending.given_up.values()), None)
    if isinstance(error, RateLimitError) and error.retry_after:
        return _explained(str(error), ledger, f"Run the same command in {duration(error.retry_after)} to resume.")
    if error:
        return _explained(str(error), ledger, job.RESUME) if ledger.any_result() else error
    if failed := ledger.first_failure():
        return _explained(f"{name}, {failed}", ledger, job.RESUME)
    if not ledger.count_answered():
        first = next(ledger.finished())
        kind = ConfigError if ledger.count_unreadable() == ledger.count_rows() else RotatorError
        return kind(printable(f"No row could be embedded. {name}, {first.place}: {first.error}"))
    return None


def _explained(message: str, ledger: Ledger, advice: str) -> RotatorError:
    return RotatorError(printable(f"{message.rstrip('.')}. {job.saved(ledger)} {advice}"))


def _write(args: argparse.Namespace, ledger: Ledger) -> None:
    out, with_ids = args.out, bool(args.id_field) or is_folder(args.file)
    write_vectors(out, ledger, with_ids=with_ids)
    rows, spent = ledger.count_rows(), ledger.spent()
    print(f"Wrote {out}: {rows} rows of {saved_width(ledger)} float32, {spent.tokens} tokens.")
    if with_ids and not is_parquet(out):
        print(f"Their ids are in {ids_path(out)}.")
    if skipped := rows - ledger.count_answered():
        filler = "null" if is_parquet(out) else "NaN"
        print(f"Skipped {skipped} of them, which are {filler}. The reasons are in {skipped_path(out)}.")
    print(f"Total {cost(spent)}.")
    ledger.complete = True

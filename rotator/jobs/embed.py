"""The job that turns texts into vectors."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rotator.config.settings import Settings
from rotator.embeddings.batcher import Coalescer
from rotator.errors import BadRequestError, ProviderError, RotatorError
from rotator.jobs import parquet
from rotator.jobs.ledger import Ledger
from rotator.jobs.rows import Finished, Task
from rotator.jobs.work import Answered, JobError, Work
from rotator.jobs.writers import FLOAT, write_json_lines, write_npy, write_parquet
from rotator.model.request import EMBEDDINGS, Request
from rotator.pipeline.context import Context
from rotator.routing.aliases import Alias
from rotator.routing.snapshot import Snapshot

MAX_FIRST_REFUSALS = 100  # if this many texts are refused before any is answered, the cause is not the texts

_INPUT = re.compile(r"input\[(\d+)\]")


class EmbedWork(Work):
    """Submits texts in groups, and leaves it to the batcher to merge or split them into full calls."""

    max_rows = 8192
    rows_per_request = 256

    def __init__(
        self, parameters: dict[str, Any], width: int, *, skip_bad: bool, max_wait: float, drain_timeout: float
    ) -> None:
        """`width` is the width of the vectors already saved, or 0 if there are none."""
        self._parameters, self._skip_bad = parameters, skip_bad
        self._width, self.max_wait, self.drain_timeout = width, max_wait, drain_timeout
        self._refusals = 0

    async def send(self, context: Context, batcher: Coalescer, tasks: list[Task], answered: Answered) -> None:
        def on_vector(index: int, vector: bytes) -> None:
            self._width = self._width or _width_of(vector)
            if _width_of(vector) == self._width:
                answered(index, vector)

        context.record.route = EMBEDDINGS
        request = Request(EMBEDDINGS, {**self._parameters, "input": [task.payload.decode() for task in tasks]})
        try:
            answer = await batcher.embed(context, request, on_vector)
        except BadRequestError as error:
            if self.is_refusal(error):
                raise
            raise JobError(error) from None  # the model or a parameter is at fault, so every row would fail
        if _width_of(answer.vectors[0]) != self._width:
            raise JobError(ProviderError(f"The model's vectors are no longer {self._width} wide."))

    def is_refusal(self, error: RotatorError) -> bool:
        names_a_text = self.index_at_fault(error) is not None
        return names_a_text or (error.status in (400, 413, 422) and error.param in (None, "input"))

    def index_at_fault(self, error: RotatorError) -> int | None:
        found = _INPUT.fullmatch(error.param or "")
        return int(found[1]) if found else None

    def refused(self, task: Task, error: RotatorError) -> JobError | None:
        error.message = _INPUT.sub("the text", error.message)  # its index in our request means nothing to the user
        self._refusals += 1
        if not self._skip_bad:
            return JobError(error, task.place)
        if not self._width and self._refusals >= MAX_FIRST_REFUSALS:
            return JobError(BadRequestError(f"The first {self._refusals} texts were all refused. The last: {error}"))
        return None


def pinned(parameters: dict[str, Any], settings: Settings) -> dict[str, Any]:
    """Returns the parameters plus an alias's first target, so that editing the alias cannot mix two models' vectors."""
    alias = Snapshot(settings).named(parameters["model"])
    return parameters | {"target": str(alias.written[0])} if isinstance(alias, Alias) else parameters


def saved_width(ledger: Ledger) -> int:
    return _width_of(ledger.any_result() or b"")


def is_parquet(out: Path) -> bool:
    return out.suffix.lower() in parquet.SUFFIXES


def ids_path(out: Path) -> Path:
    return Path(f"{out}.ids.jsonl")


def skipped_path(out: Path) -> Path:
    return Path(f"{out}.skipped.jsonl")


def write_vectors(out: Path, ledger: Ledger, *, with_ids: bool) -> None:
    """Writes the output, and beside it the files of ids and skipped rows.

    The output is written last, so that whenever it exists, the other files are complete and belong to it.
    """
    count, width = ledger.count_rows(), saved_width(ledger)
    skipped_path(out).unlink(missing_ok=True)
    ids_path(out).unlink(missing_ok=True)
    if ledger.count_answered() < count:
        write_json_lines(skipped_path(out), _skipped(ledger.finished()))
    if is_parquet(out):
        id_type = "int64" if ledger.has_only_integer_ids() else "string"
        write_parquet(out, ledger.finished(), width, id_type if with_ids else None)
        return
    if with_ids:
        write_json_lines(ids_path(out), ({"id": row.id} for row in ledger.finished()))
    write_npy(out, ledger.finished(), count, width)


def _width_of(vector: bytes) -> int:
    return len(vector) // FLOAT.itemsize


def _skipped(rows: Iterator[Finished]) -> Iterator[dict[str, Any]]:
    for row in rows:
        if row.error:
            text = row.payload.decode() or None
            yield {"row": row.number, "place": row.place, "id": row.id, "reason": str(row.error), "text": text}

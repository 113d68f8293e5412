"""The job that turns texts into vectors."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rotator.embeddings.batcher import EmbeddingBatcher
from rotator.errors import BadRequestError, ProviderError, RotatorError
from rotator.jobs import parquet
from rotator.jobs.ledger import Ledger
from rotator.jobs.rows import Finished, Task
from rotator.jobs.work import JobError, Work
from rotator.jobs.writers import FLOAT, write_json_lines, write_npy, write_parquet
from rotator.model.request import EMBEDDINGS, Request
from rotator.pipeline.context import Context

MOST_FIRST_REFUSALS = 100  # with no text ever answered, after which the texts are not the trouble


class EmbedWork(Work):
    """Asks for each text alone, and leaves it to the batcher to fill calls with them."""

    most_rows = 8192

    def __init__(
        self, parameters: dict[str, Any], width: int, *, skip_bad: bool, max_wait: float, drain_timeout: float
    ) -> None:
        """`width` is that of the vectors already saved, or 0."""
        self._parameters, self._skip_bad = parameters, skip_bad
        self.width, self.max_wait, self.drain_timeout = width, max_wait, drain_timeout
        self._refusals = 0

    async def send(self, context: Context, batcher: EmbeddingBatcher, task: Task) -> bytes:
        context.record.route = EMBEDDINGS
        try:
            answer = await batcher.embed(
                context, Request(EMBEDDINGS, {**self._parameters, "input": task.payload.decode()})
            )
        except RotatorError as error:
            self._stop_if_hopeless(error, task)
            raise
        vector = answer.vectors[0]
        self.width = self.width or len(vector) // FLOAT.itemsize
        if len(vector) != self.width * FLOAT.itemsize:
            raise JobError(ProviderError(f"The model's vectors are no longer {self.width} wide."))
        return vector

    def is_refusal(self, error: RotatorError) -> bool:
        if error.param == "input[0]":
            return True
        return error.status in (400, 413, 422) and error.param in (None, "input")

    def _stop_if_hopeless(self, error: RotatorError, task: Task) -> None:
        if not self.is_refusal(error):
            if isinstance(error, BadRequestError):  # the model or a parameter, which every row has
                raise JobError(error)
            return
        error.message = error.message.replace("input[0]", "the text")
        self._refusals += 1
        if not self._skip_bad:
            raise JobError(error, task.place)
        if not self.width and self._refusals >= MOST_FIRST_REFUSALS:
            raise JobError(BadRequestError(f"The first {self._refusals} texts were all refused. The last: {error}"))


def saved_width(ledger: Ledger) -> int:
    return len(ledger.any_result() or b"") // FLOAT.itemsize


def is_parquet(out: Path) -> bool:
    return out.suffix.lower() in parquet.SUFFIXES


def ids_path(out: Path) -> Path:
    return Path(f"{out}.ids.jsonl")


def skipped_path(out: Path) -> Path:
    return Path(f"{out}.skipped.jsonl")


def write_vectors(out: Path, ledger: Ledger, *, with_ids: bool) -> None:
    """The output comes last, so that the files beside it are whole and its own whenever it is there."""
    count, width = ledger.count_rows(), saved_width(ledger)
    skipped_path(out).unlink(missing_ok=True)
    ids_path(out).unlink(missing_ok=True)
    if ledger.count_answered() < count:
        write_json_lines(skipped_path(out), _skipped(ledger.finished()))
    if is_parquet(out):
        id_type = "int64" if ledger.has_only_whole_ids() else "string"
        write_parquet(out, ledger.finished(), width, id_type if with_ids else None)
        return
    if with_ids:
        write_json_lines(ids_path(out), ({"id": row.id} for row in ledger.finished()))
    write_npy(out, ledger.finished(), count, width)


def _skipped(rows: Iterator[Finished]) -> Iterator[dict[str, Any]]:
    for row in rows:
        if row.error:
            text = row.payload.decode() or None
            yield {"row": row.number, "place": row.place, "id": row.id, "reason": str(row.error), "text": text}

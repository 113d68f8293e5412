"""The values that pass between a job's readers, its ledger, its runner and its writers."""

import hashlib
from dataclasses import dataclass
from typing import NamedTuple

from rotator.errors import RotatorError
from rotator.model.record import Record

Id = str | int | None


class Row(NamedTuple):
    """One record of the input."""

    place: str  # where a person would look for it, such as "line 7"
    id: Id = None
    model: str = ""
    payload: bytes = b""  # what is to be sent. Rows with the same payload share one result.
    problem: str | None = None  # why it cannot be sent


class Task(NamedTuple):
    """A distinct payload that has no result yet. `number` and `place` are those of the first row that holds it."""

    number: int
    place: str
    digest: bytes
    model: str
    payload: bytes
    copies: int  # how many rows have this payload


class Finished(NamedTuple):
    """A row as it goes into the output. It has either a result or an error."""

    number: int  # counted from 0
    place: str
    id: Id
    payload: bytes
    result: bytes | None
    error: RotatorError | None


@dataclass(slots=True)
class Spent:
    """What a job has used, over all of its runs."""

    tokens: int = 0
    dollars: float = 0.0
    unpriced: int = 0  # the tokens of models whose price is unknown

    def add(self, record: Record) -> None:
        self.tokens += record.usage.total
        if record.cost is None:
            self.unpriced += record.usage.total
        else:
            self.dollars += record.cost


class UnreadableRow(RotatorError):
    """The error of a row that was never sent, because it is malformed in the input."""

    status = 400
    code = "invalid_row"


def digest_of(payload: bytes) -> bytes:
    return hashlib.sha256(payload).digest()[:16]

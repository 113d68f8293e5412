"""A job's SQLite file, which tracks what is still to be sent and keeps the results received so far."""

import dataclasses
import sqlite3
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import orjson

from rotator.errors import ConfigError, RotatorError
from rotator.jobs.rows import Finished, Row, Spent, Task, UnreadableRow, digest_of
from rotator.sqlite_file import LaterVersionError, open_sqlite, primary_code, version_of

VERSION = 2  # the first release's format is read by upgrade.py
BLOCK_TASKS, BLOCK_BYTES = 2048, 8 << 20

_SAVED = f"""
    BEGIN;
    CREATE TABLE results (digest BLOB NOT NULL UNIQUE, result BLOB NOT NULL);
    CREATE TABLE job (parameters BLOB NOT NULL, spent BLOB NOT NULL);
    INSERT INTO job VALUES ('{{}}', '{{}}');
    PRAGMA user_version = {VERSION};
    COMMIT;
"""
_TEMPORARY = """
    PRAGMA temp_store = FILE;
    CREATE TEMP TABLE rows (number INTEGER PRIMARY KEY, place, id, model, digest, problem, payload);
    CREATE TEMP TABLE tasks (number INTEGER PRIMARY KEY, model, copies, failures DEFAULT 0);
    CREATE TEMP TABLE errors (digest PRIMARY KEY, message, status, code, param);
    CREATE TEMP TABLE earlier (digest, result);
"""
_NOT_SKIPPED = "tasks.model NOT IN (SELECT value FROM json_each(:skipped))"


@dataclass(slots=True)
class Outcomes:
    """The outcomes of some tasks, to be saved together."""

    answered: list[tuple[Task, bytes]] = field(default_factory=list)
    refused: list[tuple[Task, RotatorError]] = field(default_factory=list)  # the row itself is at fault
    failed: list[tuple[Task, RotatorError]] = field(default_factory=list)  # the error may be transient

    @property
    def ended(self) -> list[Task]:
        return [task for task, _ in [*self.answered, *self.refused]]


class Ledger:
    """A SQLite file of results, each stored under the digest of the payload that was sent for it.

    Results therefore survive any edit of the input: rows may be fixed, added, removed or moved between runs.

    The input, the tasks and the errors are in temporary tables, whose unnamed file disappears with the process. So no
    input text is left on disk, a pipe is read only once, and every run retries the rows that had errors.

    Its methods block, and only one thread may use it at a time.
    """

    def __init__(self, path: Path, parameters: dict[str, Any]) -> None:
        """Opens or creates the file. `parameters` are all that a result depends on besides its payload.

        Raises ConfigError if the file holds results that were made with other parameters.
        """
        self.path = path
        self.complete = False  # the output is written, and no run could add to it
        self._db = _open(path)
        try:
            self._prepare()
            self._adopt(parameters)
        except BaseException:
            self._db.close()
            raise

    def close(self) -> None:
        """Closes the file, and deletes it if the job is complete or has no results."""
        try:
            needless = self.complete or self.any_result() is None
        finally:
            self._db.close()
        if needless:
            self.path.unlink()

    def spent(self) -> Spent:
        return Spent(**orjson.loads(self._value("SELECT spent FROM job")))

    def any_result(self) -> bytes | None:
        result: bytes | None = self._value("SELECT result FROM results LIMIT 1")
        return result

    # Loading the input

    def load_rows(self, rows: Iterable[Row]) -> None:
        values = (
            (number, row.place, row.id, row.model, digest_of(row.payload), row.problem, row.payload)
            for number, row in enumerate(rows)
        )
        with self._db:
            self._db.executemany("INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?, ?)", values)

    def refuse_repeated_ids(self, problem: str) -> None:
        first_uses = "SELECT min(number) FROM rows WHERE problem IS NULL GROUP BY id"
        with self._db:
            self._db.execute(
                f"UPDATE rows SET problem = ? WHERE problem IS NULL AND number NOT IN ({first_uses})", [problem]
            )

    def take_back(self, results: Iterable[tuple[bytes, bytes]]) -> None:
        """Imports the results of an earlier output. Raises ValueError, and imports none, if one matches no row."""
        with self._db:
            self._db.executemany("INSERT INTO earlier VALUES (?, ?)", results)
            if self._value("SELECT 1 FROM earlier WHERE digest NOT IN (SELECT digest FROM rows)"):
                raise ValueError("It holds a result for no row.")
            self._db.execute("INSERT OR IGNORE INTO results SELECT * FROM earlier")

    def plan(self) -> None:
        """Make a task of each distinct payload that has no result."""
        with self._db:
            self._db.execute(
                """INSERT INTO tasks (number, model, copies)
                SELECT min(number), model, count(*) FROM rows
                WHERE problem IS NULL AND digest NOT IN (SELECT digest FROM results) GROUP BY digest"""
            )

    def count_rows(self) -> int:
        return int(self._value("SELECT count(*) FROM rows"))

    def count_unreadable(self) -> int:
        return int(self._value("SELECT count(problem) FROM rows"))

    def count_left(self) -> int:
        """The rows that are neither answered nor refused."""
        return int(self._value("SELECT total(copies) FROM tasks"))

    def count_answered(self) -> int:
        return int(self._value("SELECT count(*) FROM rows JOIN results USING (digest) WHERE problem IS NULL"))

    def has_only_integer_ids(self) -> bool:
        return not self._value("SELECT 1 FROM rows WHERE typeof(id) = 'text' LIMIT 1")

    # Running

    def fewest_failures(self, skipped: list[str]) -> int | None:
        """Returns the lowest failure count of the tasks left, ignoring `skipped` models, or None if there are none."""
        query = f"SELECT min(failures) FROM tasks WHERE {_NOT_SKIPPED}"
        fewest: int | None = self._db.execute(query, {"skipped": orjson.dumps(skipped).decode()}).fetchone()[0]
        return fewest

    def next_tasks(self, after: int, failures: int, skipped: list[str]) -> list[Task]:
        """Returns the next block of tasks after row `after` that have failed exactly `failures` times."""
        found = self._db.execute(
            f"""SELECT number, place, digest, tasks.model, payload, copies FROM tasks CROSS JOIN rows USING (number)
            WHERE tasks.number > :after AND failures = :failures AND {_NOT_SKIPPED} ORDER BY tasks.number""",
            {"after": after, "failures": failures, "skipped": orjson.dumps(skipped).decode()},
        )
        block, size = [], 0
        for task in map(Task._make, found):
            block.append(task)
            size += len(task.payload)
            if len(block) == BLOCK_TASKS or size > BLOCK_BYTES:
                break
        found.close()
        return block

    def record(self, outcomes: Outcomes, spent: Spent) -> None:
        """Saves the results and errors, removes the tasks that have ended, and counts a failure against the rest."""
        ended = [[task.number] for task in outcomes.ended]
        failed = [[task.number] for task, _ in outcomes.failed]
        errors = [(task.digest, *_columns(error)) for task, error in [*outcomes.refused, *outcomes.failed]]
        self.save(((task.digest, result) for task, result in outcomes.answered), spent)
        with self._db:
            self._db.executemany("DELETE FROM tasks WHERE number = ?", ended)
            self._db.executemany("UPDATE tasks SET failures = failures + 1 WHERE number = ?", failed)
            self._db.executemany("INSERT OR REPLACE INTO errors VALUES (?, ?, ?, ?, ?)", errors)

    def save(self, results: Iterable[tuple[bytes, bytes]], spent: Spent) -> None:
        """Stores results by their digests, and the job's total usage."""
        with self._db:
            self._db.executemany("INSERT OR IGNORE INTO results VALUES (?, ?)", results)
            self._db.execute("UPDATE job SET spent = ?", [orjson.dumps(dataclasses.asdict(spent))])

    def give_up(self, model: str, error: RotatorError) -> None:
        """Records this error for each of the model's remaining tasks that has no error yet."""
        with self._db:
            self._db.execute(
                """INSERT OR IGNORE INTO errors
                SELECT digest, ?, ?, ?, ? FROM tasks JOIN rows USING (number) WHERE tasks.model = ?""",
                [*_columns(error), model],
            )

    # Writing the output

    def first_failure(self) -> str | None:
        """The place and the error of the first task that is left."""
        failure: str | None = self._value(
            """SELECT place || ': ' || message FROM tasks CROSS JOIN rows USING (number) JOIN errors USING (digest)
            ORDER BY tasks.number LIMIT 1"""
        )
        return failure

    def finished(self) -> Iterator[Finished]:
        """Every row, in the order of the input."""
        found = self._db.execute(
            """SELECT number, place, id, payload, problem, result, message, status, code, param
            FROM rows LEFT JOIN results USING (digest) LEFT JOIN errors USING (digest) ORDER BY number"""
        )
        for number, place, row_id, payload, problem, result, message, status, code, param in found:
            if problem:
                yield Finished(number, place, row_id, payload, None, UnreadableRow(problem))
            elif result is None:
                error = RotatorError(message or "It was not sent.", status=status, code=code, param=param)
                yield Finished(number, place, row_id, payload, None, error)
            else:
                yield Finished(number, place, row_id, payload, result, None)

    def _prepare(self) -> None:
        if version_of(self._db) == 0:
            self._db.executescript(_SAVED)
        self._db.executescript(_TEMPORARY)

    def _adopt(self, parameters: dict[str, Any]) -> None:
        earlier = orjson.loads(self._value("SELECT parameters FROM job"))
        if earlier != parameters and self.any_result() is not None:
            raise cannot_resume(f"the earlier run used {earlier}, not {parameters}", self.path)
        with self._db:
            self._db.execute("UPDATE job SET parameters = ?", [orjson.dumps(parameters)])

    def _value(self, query: str) -> Any:
        found = self._db.execute(query).fetchone()
        return found[0] if found else None


def _open(path: Path) -> sqlite3.Connection:
    try:
        # With an exclusive lock the write-ahead log needs no shared memory, which network disks lack.
        connection = open_sqlite(path, VERSION, first=["locking_mode = EXCLUSIVE"])
    except sqlite3.DatabaseError as error:
        if isinstance(error, LaterVersionError) or primary_code(error) in (
            sqlite3.SQLITE_NOTADB,
            sqlite3.SQLITE_CORRUPT,
        ):
            raise cannot_resume(f"{path} is damaged or from another version", path) from None
        raise
    connection.isolation_level = "DEFERRED"  # so that a `with` block is one transaction
    return connection


def cannot_resume(obstacle: str, partial: Path) -> ConfigError:
    return ConfigError(f"Cannot resume: {obstacle}. To start again, delete {partial}.")


def _columns(error: RotatorError) -> tuple[str, int, str, str | None]:
    return str(error), error.status, error.code, error.param

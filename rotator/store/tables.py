"""Defines and queries the tables of the SQLite store. Everything here blocks, and the caller begins transactions."""

import secrets
import sqlite3
from collections import Counter

import orjson

from rotator.store.base import (
    EXPIRED_REPORT_SECONDS,
    MAX_FEED_ENTRIES,
    OWNER_SECONDS,
    RECEIPT_SECONDS,
    USAGE_DAYS,
    Commit,
    CommitResult,
    Counts,
    Decision,
    Position,
    Posted,
    Retention,
    Salvage,
    has_missed_entries,
)
from rotator.store.changes import Bucket, Changes, Entry, decode_entries
from rotator.store.counters import Buckets, Counters, Holding, Holdings, reserving_windows_of, windows_of
from rotator.usage.segments import Segment
from rotator.usage.totals import Totals, UsageRow, row_with_room

VERSION = 2
SWEEP_EVERY = 60

# `facts` holds the replicated entries, whose version is `rank`, and `news` is the change feed.
# `receipts` holds each writer's last serial.
_VERSION_1 = (
    # One row. `time` is the latest that any process has seen; `uptime` is not used.
    "CREATE TABLE store (epoch TEXT, told INTEGER, time REAL, uptime REAL, imported INTEGER)",
    "CREATE TABLE windows (name TEXT PRIMARY KEY, buckets TEXT, expires REAL) WITHOUT ROWID",
    "CREATE TABLE facts (name TEXT PRIMARY KEY, rank REAL, fact TEXT, expires REAL) WITHOUT ROWID",
    "CREATE TABLE news (number INTEGER PRIMARY KEY, fact TEXT)",
    """CREATE TABLE usage (
        day INTEGER, client TEXT, model TEXT, key TEXT, requests INTEGER, input INTEGER, output INTEGER, cached INTEGER,
        unserved INTEGER, errors INTEGER, cost INTEGER, unpriced INTEGER, estimated INTEGER, failed_attempts INTEGER,
        PRIMARY KEY (day, client, model, key)) WITHOUT ROWID""",
    "CREATE TABLE history (number INTEGER PRIMARY KEY, expires REAL, segment BLOB)",
    "CREATE INDEX history_by_expiry ON history (expires)",
    "CREATE TABLE owners (reference TEXT PRIMARY KEY, key TEXT, expires REAL) WITHOUT ROWID",
    "CREATE INDEX owners_by_expiry ON owners (expires)",
    "CREATE TABLE reports (writer TEXT PRIMARY KEY, report TEXT, until REAL, expires REAL)",
    "CREATE TABLE receipts (writer TEXT PRIMARY KEY, serial INTEGER, expires REAL) WITHOUT ROWID",
)
_VERSION_2 = ("CREATE TABLE reservations (name TEXT PRIMARY KEY, holdings TEXT, expires REAL) WITHOUT ROWID",)
_THE_ROW = " AND ".join(f"{name} = ?" for name in UsageRow._fields)
_NEW_ROW = f"INSERT OR IGNORE INTO usage VALUES ({', '.join('?' for _ in UsageRow._fields + Totals._fields)})"
_ADD_TO_ROW = f"UPDATE usage SET {', '.join(f'{name} = {name} + ?' for name in Totals._fields)} WHERE {_THE_ROW}"


class Tables:
    """Implements the store's operations in SQL, on one connection."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._run = connection.execute
        self._swept_at = 0.0

    def upgrade(self, version: int) -> None:
        """Brings a file of an earlier version, or a new one of version 0, up to the current version."""
        for statements in (_VERSION_1, _VERSION_2)[version:]:
            for statement in statements:
                self._run(statement)
        if version == 0:
            self._run("INSERT INTO store VALUES (?, 0, 0, 0, FALSE)", [secrets.token_hex(8)])
        self._run(f"PRAGMA user_version = {VERSION}")

    def begin_epoch(self) -> None:
        """Starts a new epoch, which makes every process write back the state that it knows."""
        self._run("UPDATE store SET epoch = ?", [secrets.token_hex(8)])

    def has_imported(self) -> bool:
        return bool(self._run("SELECT imported FROM store").fetchone()[0])

    def take_import(self, changes: Changes) -> None:
        """Applies the contents of state.json, and records that it has been imported."""
        # Nothing has expired at time 0, so all is kept until the first sweep.
        self._apply(Commit("import", 1, now=0, changes=changes), now=0)
        self._run("UPDATE store SET imported = TRUE")

    def counts(self) -> Counts:
        today = self._run("SELECT max(day) FROM usage").fetchone()[0] or 0
        return Counts(self._all_buckets(), self.usage(range(today, today + 1)))

    def salvage(self, version: int) -> Salvage:
        """Returns the entries and counts. Reservations cannot lapse in a read-only file, so all count as forfeited."""
        buckets = Counter(self._all_buckets())
        for name, text in self._run("SELECT name, holdings FROM reservations") if version > 1 else ():
            for holding in _holdings(text).values():
                buckets[Bucket(name, holding.expiry)] += holding.forfeit
        return Salvage(self.entries(), buckets)

    def commit(self, batch: Commit) -> CommitResult:
        now = self._advance_time(batch.now)
        decisions, restored = self._apply(batch, now) if self._is_new(batch, now) else ([], 0)
        if now > self._swept_at + SWEEP_EVERY:
            self._sweep(now)
        position = self.position()
        return CommitResult(now, position, self._feed(batch.since, position), decisions, restored)

    def position(self) -> Position:
        return Position(*self._run("SELECT epoch, told FROM store").fetchone())

    def entries(self) -> list[Entry]:
        return decode_entries(text for (text,) in self._run("SELECT fact FROM facts"))

    def owners(self, references: list[str]) -> dict[str, str]:
        query = "SELECT reference, key FROM owners WHERE reference = ?"
        return dict(row for reference in references for row in self._run(query, [reference]).fetchall())

    def usage(self, days: range) -> dict[UsageRow, Totals]:
        rows = self._run("SELECT * FROM usage WHERE day >= ? AND day < ?", [days.start, days.stop])
        return {UsageRow(day, client, model, key): Totals(*counts) for day, client, model, key, *counts in rows}

    def last_segment(self) -> int:
        return int(self._run("SELECT max(number) FROM history").fetchone()[0] or 0)

    def segments(self, numbers: range) -> dict[int, bytes]:
        query = "SELECT number, segment FROM history WHERE number >= ? AND number < ?"
        return dict(self._run(query, [numbers.start, numbers.stop]))

    def post_report(self, writer: str, text: bytes, until: float) -> None:
        self._run(
            "REPLACE INTO reports VALUES (?, ?, ?, ?)", [writer, text.decode(), until, until + EXPIRED_REPORT_SECONDS]
        )

    def reports(self, now: float) -> dict[str, Posted]:
        rows = self._run("SELECT writer, report, until FROM reports WHERE expires > ?", [now])
        return {writer: Posted(orjson.loads(text), until) for writer, text, until in rows}

    def _advance_time(self, now: float) -> float:
        """Records `now`, and returns the latest time that any process has seen.

        A process whose clock was set back then still starts from the right time.
        """
        self._run("UPDATE store SET time = max(time, ?)", [now])
        return float(self._run("SELECT time FROM store").fetchone()[0])

    def _is_new(self, batch: Commit, now: float) -> bool:
        """Records the batch's serial. Returns False if the batch is a repeat."""
        noted = self._run(
            """INSERT INTO receipts VALUES (?, ?, ?) ON CONFLICT (writer) DO UPDATE
            SET serial = excluded.serial, expires = excluded.expires WHERE excluded.serial > serial""",
            [batch.writer, batch.serial, now + RECEIPT_SECONDS],
        )
        return noted.rowcount > 0

    def _apply(self, batch: Commit, now: float) -> tuple[list[Decision], int]:
        changes = batch.changes
        if changes.entries:
            self._keep_entries(list(changes.entries.values()), now)
        self._add_usage(changes.usage)
        if changes.history:
            self._add_history(changes.history, batch.retention, now)
        for reference, key in changes.owners.items():
            self._run("REPLACE INTO owners VALUES (?, ?, ?)", [reference, key, now + OWNER_SECONDS])
        return self._count(batch, now)

    def _keep_entries(self, entries: list[Entry], now: float) -> None:
        told = self.position().told
        for entry in entries:
            name, text = entry.name, entry.encode().decode()
            if self._run("SELECT 1 FROM facts WHERE name = ? AND rank >= ?", [name, entry.version]).fetchall():
                continue
            if entry.expires > now:
                self._run("REPLACE INTO facts VALUES (?, ?, ?, ?)", [name, entry.version, text, entry.expires])
            told += 1
            self._run("INSERT INTO news VALUES (?, ?)", [told, text])
        self._run("UPDATE store SET told = ?", [told])
        self._run("DELETE FROM news WHERE number <= ?", [told - MAX_FEED_ENTRIES])

    def _add_usage(self, usage: dict[UsageRow, Totals]) -> None:
        for day in {row.day for row in usage}:
            (rows,) = self._run("SELECT count(*) FROM usage WHERE day = ?", [day]).fetchone()
            for row, totals in usage.items():
                if row.day == day and not self._add_to_row(row, totals):
                    roomy = row_with_room(row, self._has_row, rows)
                    rows += self._run(_NEW_ROW, [*roomy, *Totals()]).rowcount
                    self._add_to_row(roomy, totals)

    def _has_row(self, row: UsageRow) -> bool:
        return bool(self._run(f"SELECT 1 FROM usage WHERE {_THE_ROW}", row).fetchall())

    def _add_to_row(self, row: UsageRow, totals: Totals) -> bool:
        """Adds totals to a row of usage. Returns False if there is no such row."""
        return self._run(_ADD_TO_ROW, [*totals, *row]).rowcount > 0

    def _add_history(self, segments: list[Segment], retention: Retention, now: float) -> None:
        number = self.last_segment()
        for segment in segments:
            number += segment.size
            self._run("INSERT INTO history VALUES (?, ?, ?)", [number, segment.ended + retention.seconds, segment.text])
        self._run("DELETE FROM history WHERE number <= ? OR expires <= ?", [number - retention.requests, now])

    def _count(self, batch: Commit, now: float) -> tuple[list[Decision], int]:
        """Applies the batch to the windows, and returns its decisions and the number of buckets restored.

        Each window is read and written once, however many of the batch's calls use it.
        """
        before = {name: self._window(name) for name in windows_of(batch)}
        counters = Counters(before, {name: self._holdings(name) for name in reserving_windows_of(batch)}, now)
        decisions = counters.apply(batch)
        for name, buckets in counters.windows.items():
            if not buckets:
                self._run("DELETE FROM windows WHERE name = ?", [name])
            elif buckets != before[name]:
                text = orjson.dumps(sorted(buckets.items())).decode()
                self._run("REPLACE INTO windows VALUES (?, ?, ?)", [name, text, max(buckets)])
        for name, by_owner in counters.holdings.items():
            self._run("DELETE FROM reservations WHERE name = ?", [name])
            if by_owner:
                text = orjson.dumps({owner: list(holding) for owner, holding in by_owner.items()}).decode()
                expires = max(max(holding.expiry, holding.until) for holding in by_owner.values())
                self._run("INSERT INTO reservations VALUES (?, ?, ?)", [name, text, expires])
        return decisions, counters.restored

    def _all_buckets(self) -> dict[Bucket, int]:
        rows = self._run("SELECT name, buckets FROM windows")
        return {Bucket(name, expiry): amount for name, text in rows for expiry, amount in _buckets(text).items()}

    def _holdings(self, name: str) -> Holdings:
        rows = self._run("SELECT holdings FROM reservations WHERE name = ?", [name]).fetchall()
        return _holdings(rows[0][0]) if rows else {}

    def _window(self, name: str) -> Buckets:
        for (text,) in self._run("SELECT buckets FROM windows WHERE name = ?", [name]).fetchall():
            return _buckets(text)
        return {}

    def _feed(self, since: Position | None, position: Position) -> list[Entry] | None:
        if since == position:
            return []
        if since is None or has_missed_entries(since, position):
            return None
        rows = self._run("SELECT fact FROM news WHERE number > ? ORDER BY number", [since.told])
        return decode_entries(text for (text,) in rows)

    def _sweep(self, now: float) -> None:
        self._swept_at = now
        for table in ("windows", "reservations", "facts", "owners", "reports", "receipts", "history"):
            self._run(f"DELETE FROM {table} WHERE expires <= ?", [now])
        self._run("DELETE FROM usage WHERE day <= ?", [now // 86400 - USAGE_DAYS])


def _holdings(text: str) -> Holdings:
    return {owner: Holding(*fields) for owner, fields in orjson.loads(text).items()}


def _buckets(text: str) -> Buckets:
    return dict(orjson.loads(text))

"""Keeps state in a SQLite file that is backed up to a private Hugging Face dataset, for a disk that is ephemeral."""

import asyncio
import contextlib
import gzip
import shutil
import sqlite3
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from filelock import FileLock
from huggingface_hub import DatasetInfo, HfApi
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError
from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

from rotator.backoff import backoff
from rotator.sqlite_file import FileThread
from rotator.store.base import Counts, StoreError, within
from rotator.store.sqlite import FILE_NAME, LOCK_WAIT, SqliteStore

T = TypeVar("T")

COPY_NAME = "state.db.gz"
SQUASH_EVERY = 100  # saves; the Hub keeps every version of a file until the history is squashed
# All in seconds.
HUB_WAIT = 25  # for one restore or save
INITIAL_RETRY, MAX_RETRY = 0.5, 60


class HubStore(SqliteStore):
    """A SQLite store that restores a missing file from its copy on the Hub.

    Until the restore has succeeded the state is unknown, so every operation fails and nothing is saved.
    """

    remote = True

    def __init__(self, folder: Path, repository: str) -> None:
        super().__init__(folder)
        self.place = f"{self.place}, with its copy in the dataset {repository}"
        self._dataset = _Dataset(repository, folder / FILE_NAME)
        self._is_restored = False
        self._failures, self._retry_at, self._problem = 0, 0.0, "it has not been restored"

    async def open(self) -> Counts:
        if not self._is_restored and time.monotonic() >= self._retry_at:
            try:
                await self._on_hub_thread(self._dataset.restore)
                self._is_restored = True
            except StoreError as error:
                self._failures, self._problem = self._failures + 1, f"it cannot be restored: {error}"
                self._retry_at = time.monotonic() + backoff(self._failures, INITIAL_RETRY, MAX_RETRY)
        return await super().open()

    async def may_hold_state(self) -> bool:
        return True

    async def save_copy(self) -> None:
        self._require_restored()
        await self._on_hub_thread(self._dataset.save)

    def _require_restored(self) -> None:
        if not self._is_restored:
            raise StoreError(self._problem)

    async def _on_thread(self, work: Callable[[float], T], lock_wait: float = LOCK_WAIT) -> T:
        self._require_restored()  # otherwise an empty file would be created, and mistaken for the state
        return await super()._on_thread(work, lock_wait)

    async def _on_hub_thread(self, work: Callable[[], None]) -> None:
        thread = FileThread("rotator-hub")  # a daemon thread, so the process can exit even if the Hub hangs
        running = thread.submit(work)
        thread.shutdown()
        await within(HUB_WAIT, asyncio.wrap_future(running))


class _Dataset:
    """Saves one file to a dataset, and restores it. The methods block. huggingface_hub reads `HF_TOKEN` itself."""

    def __init__(self, repository: str, path: Path) -> None:
        self._repository, self._path, self._hub, self._saves = repository, path, HfApi(), 0
        disable_progress_bars()

    def restore(self) -> None:
        """Fetches the file, unless this disk has it or no copy has been made yet."""
        with self._locked_scratch() as scratch:
            if self._path.exists() or COPY_NAME not in _files_of(dataset := self._private_dataset()):
                return
            packed = self._hub.hf_hub_download(
                self._repository, COPY_NAME, repo_type="dataset", revision=dataset.sha, local_dir=scratch
            )
            (copy := scratch / FILE_NAME).touch(mode=0o600)
            with gzip.open(packed) as source, copy.open("wb") as file:
                shutil.copyfileobj(source, file)
            with contextlib.closing(sqlite3.connect(copy)) as connection:
                if not copy.stat().st_size or connection.execute("PRAGMA quick_check").fetchone() != ("ok",):
                    raise StoreError("the copy is damaged")
            copy.replace(self._path)

    def save(self) -> None:
        with self._locked_scratch() as scratch:
            dataset, copy, packed = self._private_dataset(), scratch / FILE_NAME, scratch / COPY_NAME
            with contextlib.closing(sqlite3.connect(f"{self._path.absolute().as_uri()}?mode=ro", uri=True)) as state:
                state.execute("VACUUM INTO ?", (str(copy),))
            with copy.open("rb") as source, gzip.open(packed, "wb", compresslevel=1) as file:
                shutil.copyfileobj(source, file)
            self._hub.upload_file(
                path_or_fileobj=packed, path_in_repo=COPY_NAME, repo_id=self._repository, repo_type="dataset"
            )
            self._saves += 1
            # The history of a dataset that holds other files too is not ours to erase.
            if self._saves % SQUASH_EVERY == 0 and _files_of(dataset) <= {COPY_NAME, ".gitattributes", "README.md"}:
                self._hub.super_squash_history(self._repository, repo_type="dataset")

    def _private_dataset(self) -> DatasetInfo:
        try:
            dataset = self._hub.dataset_info(self._repository, timeout=HUB_WAIT)
        except RepositoryNotFoundError:
            # A dataset that the token may not see gives the same error, but then creating it fails too.
            self._hub.create_repo(self._repository, repo_type="dataset", private=True)
            dataset = self._hub.dataset_info(self._repository, timeout=HUB_WAIT)
        if not dataset.private:
            raise StoreError("the dataset is public. Make it private, or name another in ROTATOR_STATE_REPO")
        return dataset

    @contextlib.contextmanager
    def _locked_scratch(self) -> Iterator[Path]:
        """Takes the lock on the copy, yields a scratch folder, and turns any error into a StoreError.

        The lock keeps other workers out, so that an older copy never overwrites a newer one.
        """
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            lock = FileLock(self._path.with_name("hub.lock"), timeout=HUB_WAIT)
            with lock, tempfile.TemporaryDirectory(dir=self._path.parent) as scratch:
                yield Path(scratch)
        except StoreError:
            raise
        except HfHubHTTPError as error:
            status = error.response.status_code
            advice = ". HF_TOKEN must be allowed to write to it" if status in (401, 403, 404, 409) else ""
            raise StoreError(f"the Hub answered {status}{advice}") from None
        except Exception as error:  # the library's transports have errors of their own, which may quote a token
            raise StoreError(type(error).__name__) from None


def _files_of(dataset: DatasetInfo) -> set[str]:
    if dataset.siblings is None:
        raise StoreError("the Hub did not list its files")
    return {file.rfilename for file in dataset.siblings}

"""Runs several serving processes on one socket, and replaces any that dies."""

import contextlib
import multiprocessing
import os
import signal
import tempfile
import time
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import NamedTuple

from prometheus_client import multiprocess

from proxy.auth import KeyRing
from proxy.server import ServePlan, run_loop, serve
from rotator import Settings


class _Worker(NamedTuple):
    """A serving process, and the pipe on which it sends the settings of each reload."""

    process: BaseProcess
    reloads: Connection


def supervise(plan: ServePlan, settings: Settings, count: int) -> None:
    """Keeps `count` workers running until SIGINT or SIGTERM, and then waits for them to drain.

    A replacement is handed the settings that the workers last applied. It cannot rely on the files, which may hold an
    edit that was refused, nor on the settings from start-up, which may hold a key that has been revoked since.
    """
    key_ring, stopping = KeyRing(settings), []
    with tempfile.TemporaryDirectory(prefix="rotator-metrics-") as folder:
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder
        os.environ["PYTHONSAFEPATH"] = "1"  # keeps the working folder off the workers' import path
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, frame: stopping.append(number))
        workers = [_start(replace(plan, worker=index), settings) for index in range(count)]
        while not stopping:
            wait([worker.reloads for worker in workers], 0.2)  # a pipe is also ready when its worker dies
            for index, worker in enumerate(workers):
                if not worker.process.is_alive() and not stopping:
                    multiprocess.mark_process_dead(worker.process.pid)  # type: ignore[no-untyped-call]
                    time.sleep(1)
                    _follow_reloads(workers, key_ring)
                    worker.reloads.close()
                    workers[index] = _start(replace(plan, worker=index, inherited=key_ring), settings)
            _follow_reloads(workers, key_ring)
        plan.listener.close()
        for worker in workers:
            worker.reloads.close()
            worker.process.terminate()
        for worker in workers:
            worker.process.join()


def _start(plan: ServePlan, settings: Settings) -> _Worker:
    context = multiprocessing.get_context("spawn")
    reader, writer = context.Pipe(duplex=False)
    with writer:
        process = context.Process(target=_work, args=(replace(plan, reloads=writer), settings))
        process.start()
    return _Worker(process, reader)


def _follow_reloads(workers: list[_Worker], key_ring: KeyRing) -> None:
    """Passes to the key ring all the settings that the workers have sent."""
    for worker in workers:
        with contextlib.suppress(EOFError, OSError):  # the worker has died
            while worker.reloads.poll():
                key_ring.configure(worker.reloads.recv())


def _work(plan: ServePlan, settings: Settings) -> None:
    run_loop(serve(plan, settings))

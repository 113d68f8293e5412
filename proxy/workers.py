"""Runs several serving processes on one socket, and replaces any that dies."""

import multiprocessing
import os
import signal
import tempfile
import time
from dataclasses import replace
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

from prometheus_client import multiprocess

from proxy.server import ServePlan, run_loop, serve
from rotator import Settings


def supervise(plan: ServePlan, settings: Settings, count: int) -> None:
    """Keeps `count` workers running until SIGINT or SIGTERM, and then waits for them to drain."""
    context, stopping = multiprocessing.get_context("spawn"), []

    def start(number: int, *, is_replacement: bool) -> BaseProcess:
        own_plan = replace(plan, worker=number, is_replacement=is_replacement)
        worker = context.Process(target=_work, args=(own_plan, settings))
        worker.start()
        return worker

    with tempfile.TemporaryDirectory(prefix="rotator-metrics-") as folder:
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder
        os.environ["PYTHONSAFEPATH"] = "1"  # keeps the working folder off the workers' import path
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, frame: stopping.append(number))
        workers = [start(index, is_replacement=False) for index in range(count)]
        while not stopping:
            wait([worker.sentinel for worker in workers], 0.2)
            for index, worker in enumerate(workers):
                if not worker.is_alive() and not stopping:
                    multiprocess.mark_process_dead(worker.pid)  # type: ignore[no-untyped-call]
                    time.sleep(1)
                    workers[index] = start(index, is_replacement=True)
        plan.listener.close()
        for worker in workers:
            worker.terminate()
        for worker in workers:
            worker.join()


def _work(plan: ServePlan, settings: Settings) -> None:
    run_loop(serve(plan, settings))

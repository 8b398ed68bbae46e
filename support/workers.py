"""Runs the answer checker in worker processes, under a deadline. No torch."""

import json
import logging
import os
import re
import resource
import signal
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache

from support.answers import same_answer
from support.console import LOCAL_WORLD
from support.files import ROOT
from support.solutions import last_box

CHECK_SECONDS = 5  # of CPU time, so that a verdict does not depend on how busy the machine is
CHECK_BYTES = 2**31
# -P keeps the user's folder, which may have a `support` of its own, off the path.
START = "import sys; sys.path.insert(0, sys.argv[1]); from support.workers import serve; serve()"
WORKER = [sys.executable, "-P", "-c", START, str(ROOT)]
BROKEN = "The answer checker has stopped working. Run `pip install -r requirements.txt` to repair it."


class Checker:
    """A pool of worker processes that run same_answer. Training, evaluation and data preparation share it."""

    def __init__(self) -> None:
        cores = (os.cpu_count() or 1) // LOCAL_WORLD
        self.pool = ThreadPoolExecutor(min(8, max(1, cores)))  # each thread talks to one worker
        self.workers: dict[int, subprocess.Popen[str]] = {}
        self.submit = lru_cache(2**16)(self._submit)
        self.self_test = self.pool.submit(self._ask, "x + x", "2x")

    def check(self, response: str, gold: str) -> Future[bool | None]:
        """Is the response's last box the gold answer? None means that the check was killed: it scores 0."""
        if self.self_test.result() is not True:
            sys.exit(BROKEN)
        return self.submit(last_box(response) or "", gold.strip())

    def _submit(self, answer: str, gold: str) -> Future[bool | None]:
        if answer and answer != gold and not all(re.fullmatch(r"0|-?[1-9][0-9]*", x) for x in (answer, gold)):
            return self.pool.submit(self._ask, answer, gold)
        obvious: Future[bool | None] = Future()
        obvious.set_result(answer == gold != "")
        return obvious

    def _ask(self, answer: str, gold: str) -> bool | None:
        if (worker := self.workers.get(threading.get_ident())) is None:
            worker = self.workers[threading.get_ident()] = subprocess.Popen(
                WORKER, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
            )
        assert worker.stdin and worker.stdout
        try:
            print(json.dumps([answer, gold]), file=worker.stdin, flush=True)
            return json.loads(worker.stdout.readline())
        except (OSError, ValueError):
            sys.exit(BROKEN)

    def close(self) -> None:
        self.pool.shutdown(cancel_futures=True)
        for worker in self.workers.values():
            worker.communicate()


def serve() -> None:
    """Answers a line with a line. A forked child does the work, so replacing a killed one costs no imports."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    logging.disable()  # math-verify warns that its own timeout is off
    if not same_answer("0.5", r"\frac{1}{2}") or same_answer("x", "x+1"):
        sys.exit("math-verify gives wrong verdicts")
    while os.fork():
        _, status = os.wait()
        if os.WTERMSIG(status) not in (signal.SIGPROF, signal.SIGSEGV, signal.SIGABRT):
            return  # finished, or killed from outside, perhaps while idle: a stray reply would shift all later ones
        print("null", flush=True)
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_AS, (CHECK_BYTES, CHECK_BYTES))
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, CHECK_SECONDS)  # the kernel kills us, even inside one long C call
        try:
            verdict = same_answer(*json.loads(line))
        except Exception:  # sympy has countless ways to fail on nonsense, MemoryError among them
            verdict = None
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(verdict), flush=True)

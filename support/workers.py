"""Runs a verifier in worker processes, under a deadline. No torch."""

import json
import logging
import os
import re
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from subprocess import PIPE
from typing import NamedTuple, Self

from support.answers import same_answer
from support.console import LOCAL_WORLD, users_traceback
from support.files import ROOT
from support.rows import Row
from support.solutions import given_answer, last_box

CHECK_SECONDS = 5  # of CPU time, so that a verdict does not depend on how busy the machine is
WAIT_SECONDS = 60  # on the clock, for a verifier that sleeps or waits for another program
CHECK_BYTES = 2**31  # beyond what its imports take
# -P keeps the user's folder, which may have a `support` of its own, off the path.
START = "import sys; sys.path.insert(0, sys.argv[1]); from support.workers import serve_answers; serve_answers()"
ANSWERS = [sys.executable, "-P", "-c", START, str(ROOT)]
BROKEN = "The answer checker has stopped working. Run `pip install -r requirements.txt` to repair it."


class Verifier(NamedTuple):
    """A user's own."""

    command: list[str]  # starts a process that calls serve_verifier
    low: float
    high: float


class Checker:
    """A pool of workers that run a user's verifier, or else compare answers. A result of None is a killed check."""

    def __init__(self, verifier: Verifier | None = None) -> None:
        cores = (os.cpu_count() or 1) // LOCAL_WORLD
        self.verifier = verifier
        self.pool = ThreadPoolExecutor(min(8, max(1, cores)))  # each thread talks to one worker
        self.workers: dict[int, subprocess.Popen[str]] = {}
        self.submit = lru_cache(2**16)(self._submit)
        self.self_test = None if verifier else self.pool.submit(self._ask, "x + x", "2x")

    def grade(self, response: str, row: Row) -> Future[float | None]:
        """The response's core reward."""
        if self.verifier:
            return self.pool.submit(self._verify, self.verifier, response, row)
        return self.compare(given_answer(response, row), row.answer)

    def check(self, response: str, gold: str) -> Future[float | None]:
        """Is the response's last box the gold answer?"""
        return self.compare(last_box(response) or "", gold)

    def compare(self, answer: str, gold: str) -> Future[float | None]:
        """Each pair is checked once, and two integers need no worker."""
        if not self.self_test or self.self_test.result() is not True:
            sys.exit(BROKEN)
        return self.submit(answer, gold.strip())

    def _submit(self, answer: str, gold: str) -> Future[float | None]:
        if answer and answer != gold and not all(re.fullmatch(r"0|-?[1-9][0-9]*", x) for x in (answer, gold)):
            return self.pool.submit(self._ask, answer, gold)
        obvious: Future[float | None] = Future()
        obvious.set_result(answer == gold != "")
        return obvious

    def _verify(self, verifier: Verifier, response: str, row: Row) -> float | None:
        r = self._ask(response, row)
        if isinstance(r, str):
            shown = json.dumps(row._asdict() | {"response": response}, ensure_ascii=False)
            sys.exit(f"{r}The verifier failed on {row.id}: {shown[:1000]}{'...' * (len(shown) > 1000)}")
        if r is not None and not verifier.low <= round(r, 9) <= verifier.high:  # D_max and the filter would be wrong
            sys.exit(
                f"The verifier gave {r} on {row.id}, outside core_low={verifier.low} to core_high={verifier.high}."
            )
        return r and round(r, 9)

    def _ask(self, *arguments: object) -> float | None:
        if (worker := self.workers.get(threading.get_ident())) is None:
            command = self.verifier.command if self.verifier else ANSWERS
            worker = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True, start_new_session=True)
            self.workers[threading.get_ident()] = worker
        assert worker.stdin and worker.stdout
        try:
            print(json.dumps(arguments), file=worker.stdin, flush=True)
            return json.loads(worker.stdout.readline())
        except (OSError, ValueError):
            sys.exit("The verifier's process has ended, so nothing can be graded." if self.verifier else BROKEN)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Waits for no check, and ends whatever a verifier has started."""
        for wait in (False, True):  # twice, since a thread may be starting its worker just now
            self.pool.shutdown(wait, cancel_futures=True)
            for worker in list(self.workers.values()):
                with suppress(ProcessLookupError):
                    os.killpg(worker.pid, signal.SIGKILL)
        for worker in self.workers.values():
            with suppress(OSError):
                worker.communicate()


# ---- In a worker -----------------------------------------------------------------------------------------


def serve(load: Callable[[], Callable[..., object]]) -> None:
    """Answers a line with a line. A forked child does the work, so replacing a killed one costs no imports."""
    requests, replies = open(os.dup(0)), open(os.dup(1), "w")  # noqa: SIM115
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # what a verifier prints is for the user
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    function = load()
    while os.fork():
        _, status = os.wait()
        if os.WTERMSIG(status) not in (signal.SIGPROF, signal.SIGALRM, signal.SIGSEGV, signal.SIGABRT):
            return  # finished, or killed from outside, perhaps while idle: a stray reply would shift all later ones
        print("null", file=replies, flush=True)
    if sys.platform == "linux":
        limit = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + CHECK_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    for line in requests:
        signal.setitimer(signal.ITIMER_PROF, CHECK_SECONDS)  # the kernel kills us, even inside one long C call
        signal.alarm(WAIT_SECONDS)
        result = function(*json.loads(line))
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.alarm(0)
        sys.stdout.flush()
        print(json.dumps(result), file=replies, flush=True)


def serve_answers() -> None:
    def compare(answer: str, gold: str) -> bool | None:
        try:
            return same_answer(answer, gold)
        except Exception:  # sympy has countless ways to fail on nonsense, MemoryError among them
            return None

    def load() -> Callable[..., object]:
        logging.disable()  # math-verify warns that its own timeout is off
        if not same_answer("0.5", r"\frac{1}{2}") or same_answer("x", "x+1"):
            sys.exit("math-verify gives wrong verdicts")
        return compare

    serve(load)


def serve_verifier(find: Callable[[], Callable[[str, Row], float]]) -> None:
    """Replies with a number, with null if memory ran out, or with the text of an error."""

    def verify(core: Callable[[str, Row], float], response: str, row: Row) -> float | str | None:
        try:
            r = core(response, row)
        except MemoryError:
            return None
        except BaseException as error:
            return users_traceback(error)
        return float(r) if hasattr(r, "__float__") else f"It returned {r!r}, which is not a number. "

    def load() -> Callable[..., object]:
        core = find()
        return lambda response, row: verify(core, response, Row(*row))

    serve(load)

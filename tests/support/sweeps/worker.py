"""A forked process that calls one function, so that a crash or a hang costs only that call."""

import multiprocessing
import os
import signal
import sys
import traceback


class WorkerLostError(Exception):
    pass


class Worker:
    """The process starts at the first call, as a copy of this one. After `stop` or a loss the next call starts anew."""

    def __init__(self, function, timeout):
        self.function, self.timeout, self.pid = function, timeout, None

    def __call__(self, *arguments):
        if self.pid is None:
            self._start()
        try:
            self.pipe.send(arguments)
            if self.pipe.poll(self.timeout):
                return self.pipe.recv()
        except (EOFError, ConnectionError):
            status = self.stop()
            cause = signal.Signals(-status).name if status < 0 else f"status {status}"
            raise WorkerLostError(f"the process ended with {cause}") from None
        self.stop()
        raise WorkerLostError(f"no result came within {self.timeout:g} seconds")

    def _start(self):
        self.pipe, theirs = multiprocessing.Pipe()
        sys.stdout.flush()
        self.pid = os.fork()
        if self.pid == 0:
            self.pipe.close()
            self._serve(theirs)
        theirs.close()

    def _serve(self, pipe):
        try:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # What a model prints would drown the report.
            while True:
                pipe.send(self.function(*pipe.recv()))
        except Exception as error:
            if not isinstance(error, EOFError | ConnectionError):
                traceback.print_exc()
        finally:
            os._exit(1)

    def stop(self):
        """End the process, if there is one, and return its exit status."""
        if self.pid is None:
            return None
        pid, self.pid = self.pid, None
        os.kill(pid, signal.SIGKILL)
        self.pipe.close()
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

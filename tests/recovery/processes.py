"""Worker processes that start quickly: each is forked from one that has done the imports and nothing else."""

import atexit
import gc
import json
import os
import signal
import subprocess
import sys
import threading
import traceback
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
_one_at_a_time = threading.Lock()


class Worker:
    """Runs what `python worker.py APP` runs."""

    def __init__(self, app, env, log):
        self.log, self.home = log, Path(env["OUTLAST_HOME"])
        log.touch()
        with _one_at_a_time:
            parent = _parent()
            print(json.dumps([app, env, str(log)]), file=parent.stdin, flush=True)
            self.process = psutil.Process(int(parent.stdout.readline()))

    @property
    def serving(self):
        return "Serving" in self.log.read_text()

    @property
    def alive(self):
        return self._status() not in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)

    @property
    def frozen(self):
        return self._status() == psutil.STATUS_STOPPED

    def kill(self):
        self._send(signal.SIGKILL)

    def terminate(self):
        self._send(signal.SIGTERM)

    def freeze(self):
        self._send(signal.SIGSTOP)

    def thaw(self):
        self._send(signal.SIGCONT)

    def _send(self, number):
        with suppress(psutil.NoSuchProcess):
            self.process.send_signal(number)

    def _status(self):
        with suppress(psutil.NoSuchProcess):
            if self.process.is_running():
                return self.process.status()
        return psutil.STATUS_DEAD


@cache
def _parent():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = subprocess.Popen([sys.executable, "-m", __name__], cwd=ROOT, text=True, **pipes)
    atexit.register(process.communicate)
    return process


def _fork_workers():
    for module in (
        "outlast.worker",
        "outlast.sandboxes.providers.local",
        "openai.resources.responses",
        "boto3",
    ):
        import_module(module)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        if pid := os.fork():
            print(pid, flush=True)
            continue
        try:
            _be_worker(*json.loads(line))
        except SystemExit as refusal:
            print(refusal, file=sys.stderr)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)


def _be_worker(app, env, log):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    os.environ.clear()
    os.environ.update(env)
    sys.argv[1:] = [app]
    import_module("outlast.worker").main()


if __name__ == "__main__":
    _fork_workers()

"""One test's own folder, sockets and processes."""

import contextlib
import fcntl
import itertools
import os
import pathlib
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap

import pytest

from . import GPUFETTO, ROOT, wait_for
from .downloads import fetched
from .trace import Trace

PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
PRELUDE = "import os, sys, threading, time\nfrom cuda import *\n"


class Lab:
    def __init__(self, layout, processor):
        """A `layout` of None leaves the choice to gpufetto, as most users do."""
        # Not pytest's folder, whose path can be too long for a socket.
        self.folder = pathlib.Path(tempfile.mkdtemp(prefix="gpufetto-test-"))
        self.layout, self.processor = layout, processor
        self.output = self.folder / "trace.pftrace"
        self.cleanup = contextlib.ExitStack()
        self.cleanup.callback(shutil.rmtree, self.folder)
        self.numbers = itertools.count()
        self.env = {
            key: value for key, value in os.environ.items() if not key.startswith("GPUFETTO")
        }
        self.env |= {
            "PERFETTO_PRODUCER_SOCK_NAME": str(self.folder / "producer"),
            "PERFETTO_CONSUMER_SOCK_NAME": str(self.folder / "consumer"),
            "XDG_CACHE_HOME": str(self.folder / "cache"),
            "TMPDIR": str(self.folder),
            "PYTHONUNBUFFERED": "1",
        }

    @property
    def layout_flags(self):
        return ["--layout", self.layout] if self.layout else []

    @property
    def layout_setting(self):
        return f"layout={self.layout}" if self.layout else ""

    def use_standins(self, build):
        self.env |= {"SIM_BUILD": str(build), "PYTHONPATH": f"{ROOT}/tests/standin:{ROOT}/python"}

    def shorten(self, **limits):
        """Sets time limits of gpufetto's, by the names that `TimeLimit` has for them in src."""
        overrides = " ".join(f"{name}={value}" for name, value in limits.items())
        self.env["GPUFETTO_TEST_TIME_LIMITS"] = overrides

    def spawn(self, *command, env=None, **options):
        """Starts a process that is killed, with all its children, when the test ends."""
        options = PIPES | {"cwd": self.folder, "text": True, "errors": "replace"} | options
        words = [str(word) for word in command]
        process = subprocess.Popen(
            words, env=self.env | (env or {}), start_new_session=True, **options
        )
        self.cleanup.callback(kill_group, process)
        return process

    def run(self, *command, status=0, input="", **options):
        return finish(self.spawn(*command, **options), status, input)

    def gpufetto(self, *arguments, **options):
        return self.run(GPUFETTO, *arguments, **options)

    def program(self, source, python=None):
        """The command for a Python program that drives the stand-ins."""
        path = self.folder / f"program{next(self.numbers)}.py"
        path.write_text(PRELUDE + textwrap.dedent(source))
        return [python, path] if python else [sys.executable, "-S", path]

    def record_command(self, program, *flags):
        program = self.program(program) if isinstance(program, str) else program
        return [GPUFETTO, "record", "-o", self.output, *self.layout_flags, *flags, "--", *program]

    def record(self, program, *flags, tolerating=frozenset(), **options):
        """Records a program and loads its trace, which gets the run's `stdout` and `stderr`."""
        result = self.run(*self.record_command(program, *flags), **options)
        assert self.output.exists(), result.stderr
        trace = self.load(tolerating=tolerating)
        trace.stdout, trace.stderr = result.stdout, result.stderr
        return trace

    def load(self, path=None, tolerating=frozenset()):
        trace = Trace(self.processor, path or self.output)
        assert trace.problems().keys() <= tolerating, (trace.problems(), trace.notices())
        return trace

    def dormant(self, source, **options):
        """Starts a program under `gpufetto run` that then runs each line that it is told."""
        obey = "\nprint('ready')\nfor line in sys.stdin: print(eval(line))\n"
        command = options.pop("under", [GPUFETTO, "run", "--"])
        return Puppet(
            self.spawn(*command, *self.program(textwrap.dedent(source) + obey), **options)
        )

    def need(self, program):
        if not shutil.which(program, path=self.env["PATH"]):
            pytest.skip(f"{program} is not on PATH")

    def need_perfetto(self, program):
        """Puts Debian's build on the PATH. A machine without apt has to bring its own."""
        if shutil.which("apt-get"):
            self.env["PATH"] = f"{fetched('debian')}/bin:{self.env['PATH']}"
        self.need(program)

    def need_namespaces(self):
        self.need("unshare")
        if self.run("unshare", "--mount", "--pid", "--net", "true", status=None).returncode:
            pytest.skip("namespaces are not permitted here")

    def start_traced(self, *flags, **options):
        self.need_perfetto("traced")
        traced = self.spawn("traced", *flags, stderr=subprocess.DEVNULL, **options)
        wait_for(self.service_state, "traced")
        return traced

    def service_state(self):
        return self.run(
            "perfetto", "--query-raw", status=None, text=False, errors=None, input=b""
        ).stdout

    def producer_count(self):
        return self.service_state().count(b"\x08gpufetto")

    def wait_for_producers(self, count=1):
        wait_for(lambda: self.producer_count() >= count, "producers")

    def wait_for_producers_to_leave(self):
        """A stop that overtakes the news of an exit fails to flush the dead producer."""
        wait_for(lambda: self.producer_count() == 0, "producers to leave")

    def start_probes(self):
        need_ftrace(self)
        # If its service is frozen, it may die with ftrace still on.
        self.cleanup.callback(self.run, "traced_probes", "--cleanup-after-crash")
        self.spawn("traced_probes", stderr=subprocess.DEVNULL)
        wait_for(lambda: b"linux.ftrace" in self.service_state(), "traced_probes")

    def config(self, settings="", size_kb=65536, more=""):
        source = f'name: "gpufetto" legacy_config: "{self.layout_setting} {settings}"'
        return f"buffers {{ size_kb: {size_kb} }} data_sources {{ config {{ {source} }} }} {more}"

    def session(self, config=None):
        """Starts a session with the stock client, and returns when it is running."""
        path = self.folder / f"session{next(self.numbers)}.pftrace"
        command = ["perfetto", "--txt", "-c", "-", "-o", path, "--notify-fd", "1"]
        client = self.spawn(*command)
        client.stdin.write(config or self.config())
        client.stdin.close()
        client.stdin = None
        assert client.stdout.read(1) == "\0", client.stderr.read()
        return Session(self, client, path)


class Session:
    def __init__(self, lab, client, path):
        self.lab, self.client, self.path = lab, client, path

    def stop(self):
        self.client.terminate()
        return self.wait()

    def wait(self):
        self.client.communicate()
        return self

    def load(self, tolerating=frozenset()):
        return self.lab.load(self.path, tolerating)


class Puppet:
    def __init__(self, process):
        self.process, self.pid = process, process.pid
        assert process.stdout.readline() == "ready\n", process.stderr.read()

    def do(self, expression):
        with contextlib.suppress(BrokenPipeError):
            print(expression, file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline()
        assert answer, f"{self.process.stderr.read()}\nIt ended with {self.process.wait()}."
        return answer.strip()

    def finish(self, status=0):
        return finish(self.process, status)


def finish(process, status=0, input=None):
    stdout, stderr = process.communicate(input)
    assert status is None or process.returncode == status, f"{process.returncode}: {stderr}"
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def kill_group(process):
    # First politely, so that traced_probes switches ftrace off.
    for number in [signal.SIGTERM, signal.SIGKILL]:
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, number)
            process.wait(2)
    for pipe in filter(None, [process.stdin, process.stdout, process.stderr]):
        with contextlib.suppress(OSError):
            pipe.close()


def need_ftrace(lab):
    """The machine has one ftrace, so tests that run side by side take turns with it."""
    if not os.access("/sys/kernel/tracing/tracing_on", os.W_OK):
        pytest.skip("ftrace is not permitted here")
    lab.need_perfetto("traced_probes")
    lock = os.open("/sys/kernel/tracing/README", os.O_RDONLY)
    lab.cleanup.callback(os.close, lock)
    fcntl.flock(lock, fcntl.LOCK_EX)

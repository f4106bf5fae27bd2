"""A recording of a job that is already running."""

import signal

from . import GPUFETTO


class LateRecording:
    """A `record --pid` that has begun."""

    def __init__(self, lab, program, *flags):
        flags = ["-o", lab.output, *lab.layout_flags, "--pid", program.pid, *flags]
        self.process, self.said = lab.spawn(GPUFETTO, "record", *flags), ""
        while "recording 1 process" not in self.said:
            line = self.process.stderr.readline()
            assert line, self.said
            self.said += line

    def wait(self, status=0):
        """Returns all that it said."""
        self.said += self.process.stderr.read()
        assert self.process.wait() == status, self.said
        return self.said

    def stop(self, status=0):
        self.process.send_signal(signal.SIGINT)
        return self.wait(status)

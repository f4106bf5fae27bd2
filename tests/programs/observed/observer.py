"""Talks to the thread that observer.rs starts in this process. It runs on 3.9 and later."""

import ctypes
import json
import os
import select

CPUS = sorted(os.sched_getaffinity(0))


class Observer:
    def __init__(self):
        requests, self.requests = os.pipe()
        readable, answers = os.pipe()
        self.answers = os.fdopen(readable)
        # Reads tear only while both threads run at once, so the observer gets a CPU of its own.
        os.sched_setaffinity(0, CPUS[:1])
        ctypes.CDLL(os.environ["OBSERVER"]).observe(requests, answers)
        os.sched_setaffinity(0, CPUS[1:] or CPUS)

    def send(self, **request):
        os.write(self.requests, f"{json.dumps(request)}\n".encode())

    def has_answered(self):
        return bool(select.select([self.answers], [], [], 0)[0])

    def answer(self):
        return json.loads(self.answers.readline())

    def ask(self, **request):
        self.send(**request)
        return self.answer()

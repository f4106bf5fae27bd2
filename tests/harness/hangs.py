"""What `stacks` says."""

import json

from .report import line_at


def stacks(lab, *jobs, flags=(), **options):
    pids = ",".join(str(job.pid) for job in jobs)
    return json.loads(lab.gpufetto("stacks", "--json", "--pid", pids, *flags, **options).stdout)


def suspect(result):
    (index,) = result["suspects"]
    return result["processes"][index]


def suspects_line(result):
    return line_at(suspect(result)["source"]).strip()

"""Reads what a trace and its report say about memory."""

from .report import kinds

MIB, GIB = 1 << 20, 1 << 30


def finding(result, kind):
    (found,) = [it for it in result["findings"] if it["kind"] == kind]
    return found


def memory_kinds(result):
    about_memory = {"out_of_memory", "memory_growth", "allocator_retries"}
    return [kind for kind in kinds(result["findings"]) if kind in about_memory]


def counter(trace, name):
    return trace.column(f"""
        SELECT value FROM counter JOIN counter_track track ON track.id = track_id
        WHERE name = '{name}' ORDER BY ts""")


def heaps(trace):
    """The bytes in each of Perfetto's heaps, by function and origin. "GPU 0" is cut off."""
    found = {}
    for row in trace.rows("""
        SELECT heap_name, origin.name AS origin, caller.name AS function, sum(size) AS size
        FROM heap_profile_allocation
        JOIN stack_profile_callsite site ON site.id = callsite_id
        JOIN stack_profile_frame origin ON origin.id = site.frame_id
        LEFT JOIN stack_profile_callsite parent ON parent.id = site.parent_id
        LEFT JOIN stack_profile_frame caller ON caller.id = parent.frame_id
        GROUP BY 1, 2, 3"""):
        found.setdefault(row.heap_name.split(" ", 2)[2], {})[row.function, row.origin] = row.size
    return found

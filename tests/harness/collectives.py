"""Collectives as Perfetto sees them."""


def kernels(trace, where="1"):
    """The args of each kernel that has a collective's, in the order of the launches."""
    rows = trace.rows(f"""
        SELECT id FROM gpufetto_collective JOIN gpufetto_work AS work USING (id)
        WHERE {where} ORDER BY launch_ts, work.ts""")
    return [trace.args(row) for row in rows]


def by_rank(trace):
    processes = "SELECT upid FROM process WHERE name GLOB '*rank *' ORDER BY name"
    return [kernels(trace, f"work.upid = {upid}") for upid in trace.column(processes)]

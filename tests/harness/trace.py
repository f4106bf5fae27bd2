"""A trace as Perfetto sees it."""

import functools
import os
import re
import shutil
import subprocess
from types import SimpleNamespace

from . import ROOT
from .upstream import Frame, Stacked

# A condition on `gpufetto_work`.
LAUNCHED_ON_CPU = """(
    SELECT state FROM thread_state t
    WHERE t.utid = launch_utid AND t.ts <= launch_ts ORDER BY t.ts DESC LIMIT 1
) = 'Running'"""


@functools.cache
def modern_processor():
    """The path of a trace processor of v55 or later, if there is one."""
    names = [os.environ.get("TRACE_PROCESSOR"), "trace_processor_shell", "trace_processor"]
    for path in filter(None, (name and shutil.which(name) for name in names)):
        output = subprocess.run([path, "--version"], capture_output=True, text=True).stdout
        if (version := re.search(r"v(\d+)", output)) and int(version[1]) >= 55:
            return path
    return None


class NativeEngine:
    def __init__(self, path):
        from perfetto.trace_processor import TraceProcessor, TraceProcessorConfig

        config = TraceProcessorConfig(bin_path=modern_processor(), load_timeout=60)
        self.processor = TraceProcessor(trace=str(path), config=config)

    def query(self, sql):
        return [vars(row) for row in self.processor.query(sql)]

    def close(self):
        self.processor.close()


class Trace:
    def __init__(self, engine):
        self.engine = engine

    def rows(self, sql):
        if "gpufetto_" in sql:
            assert self.has_tables
        return [SimpleNamespace(**row) for row in self.engine.query(sql)]

    @functools.cached_property
    def has_tables(self):
        return self.engine.query((ROOT / "sql/gpufetto.sql").read_text() + "SELECT 1 AS ok")

    def tuples(self, sql):
        return [tuple(vars(row).values()) for row in self.rows(sql)]

    def column(self, sql):
        return [value for (value,) in self.tuples(sql)]

    def value(self, sql):
        (value,) = self.column(sql)
        return value

    def problems(self):
        """The statistics that the UI shows as errors or data loss."""
        severe = "severity IN ('error', 'data_loss') AND value > 0"
        return dict(
            self.tuples(f"SELECT name, sum(value) AS n FROM stats WHERE {severe} GROUP BY 1")
        )

    def has_only_lost_in_transit(self):
        """A sudden end can catch records between the program and `record`, which counts them."""
        lost = self.totals("Records lost in all").get("lost_sink")
        return self.problems() == ({"traced_buf_trace_writer_packet_loss": lost} if lost else {})

    def work(self, where="1"):
        return self.rows(f"SELECT * FROM gpufetto_work WHERE {where} ORDER BY ts, id")

    def count(self, where="1"):
        return self.value(f"SELECT count() AS n FROM gpufetto_work WHERE {where}")

    def slices(self, name):
        return self.rows(f"SELECT id, ts, dur, depth FROM slice WHERE name = '{name}' ORDER BY ts")

    def args(self, item):
        """A slice's args, under the names that both layouts share."""
        value = "coalesce(int_value, real_value, string_value)"
        joined = f"slice JOIN args USING (arg_set_id) WHERE slice.id = {item.id}"
        pairs = self.tuples(f"SELECT key, {value} AS value FROM {joined}")
        return {key.removeprefix("debug."): value for key, value in pairs}

    def arrows(self):
        """The names at the ends of each arrow. One that ends on `resumed` counts for its call."""
        return sorted(
            self.tuples("""
                SELECT a.name AS source, iif(b.name = 'resumed', parent.name, b.name) AS target
                FROM flow JOIN slice a ON a.id = slice_out JOIN slice b ON b.id = slice_in
                LEFT JOIN slice parent ON parent.id = b.parent_id""")
        )

    def calls(self):
        on_thread = "slice JOIN thread_track t ON t.id = track_id"
        is_call = "slice.name GLOB 'cu*' OR slice.name GLOB 'hip*' OR slice.name GLOB 'ze*'"
        return self.column(f"SELECT slice.name FROM {on_thread} WHERE {is_call} ORDER BY ts, depth")

    def knows_stacks(self):
        """With their weights, as trace processor v58 and later do."""
        columns = "SELECT name FROM pragma_table_info('__intrinsic_track_event_callstacks')"
        return "weight" in self.column(columns)

    def stacks(self):
        """As `upstream.stacks`, but in order of time, from the tables that the UI reads."""
        sites = {
            site.id: site
            for site in self.rows("""
                SELECT site.id, parent_id, frame.name, source_file, line_number
                FROM stack_profile_callsite site
                JOIN stack_profile_frame frame ON frame.id = frame_id
                LEFT JOIN stack_profile_symbol USING (symbol_set_id)""")
        }

        def frames(site):
            outer = () if site.parent_id is None else frames(sites[site.parent_id])
            return (*outer, Frame(site.source_file or "", site.name, site.line_number or 0))

        events = self.rows("""
            SELECT name, callsite_id, weight
            FROM __intrinsic_track_event_callstacks stack JOIN slice ON slice.id = stack.slice_id
            ORDER BY ts""")
        return [Stacked(it.name, frames(sites[it.callsite_id]), it.weight or 0) for it in events]

    def totals(self, mark="Recording ended"):
        """The counts on each such instant, added up."""
        joined = f"slice JOIN args USING (arg_set_id) WHERE slice.name = '{mark}'"
        pairs = self.tuples(f"SELECT key, sum(int_value) AS n FROM {joined} GROUP BY 1")
        return {key.removeprefix("debug."): value for key, value in pairs}

    def gauges(self, gpu=None):
        """The values of each GPU counter, in order of time."""
        values = {}
        for it in self.rows("SELECT * FROM gpufetto_counter"):
            if gpu in (None, it.gpu):
                values.setdefault(it.name, []).append(it.value)
        return values

    def notices(self):
        return " | ".join(self.column("SELECT name FROM slice WHERE category = 'gpufetto'"))

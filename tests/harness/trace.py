"""A trace as Perfetto sees it."""

import pathlib
import re
from types import SimpleNamespace

from . import ROOT
from .upstream import Frame, Stacked

# These are the statements of the SQL that we ship, in order, by the table that each creates.
TABLES = {
    statement.split()[5]: statement
    for statement in re.split(r"(?m)^(?=CREATE)", (ROOT / "sql/gpufetto.sql").read_text())[1:]
}

# A test may tell `Lab.load` to tolerate these errors in Perfetto's statistics. Any other fails it.
# Some kernels omit a few context switches.
FTRACE_GAPS = {"mismatched_sched_switch_tids"}
# gpufetto tells Perfetto of the records that it has lost.
LOSSES = {"traced_buf_trace_writer_packet_loss", "traced_buf_sequence_packet_loss"}

# A sample is named after a function of the program, so a search by name must leave samples out.
IS_NOT_SAMPLE = "coalesce(slice.category, '') NOT IN ('host_sample', 'host_stall')"

# These are all slices, where a kernel has its whole name in place of the short one.
FULLY_NAMED_SLICES = """(
    SELECT id, ts, dur, track_id, parent_id, category, coalesce(
        extract_arg(arg_set_id, 'kernel_demangled_name'),
        extract_arg(arg_set_id, 'debug.kernel_demangled_name'),
        name
    ) AS name FROM slice
)"""

# A condition on `gpufetto_work`.
LAUNCHED_ON_CPU = """(
    SELECT state FROM thread_state t
    WHERE t.utid = launch_utid AND t.ts <= launch_ts ORDER BY t.ts DESC LIMIT 1
) = 'Running'"""


class Trace:
    # A processor holds one trace at a time. This maps each processor to the one that it holds.
    loaded = {}

    def __init__(self, processor, path):
        self.processor, self.data = processor, pathlib.Path(path).read_bytes()
        self.missing_tables = {}

    def rows(self, sql):
        if self.loaded.get(self.processor) is not self:
            self.loaded[self.processor] = None
            self.processor.load(self.data)
            self.loaded[self.processor], self.missing_tables = self, dict(TABLES)
        # The later tables take long on a large trace, and most tests need only the first.
        while self.missing_tables.keys() & re.findall(r"\w+", sql):
            self.processor.query(self.missing_tables.pop(next(iter(self.missing_tables))))
        return [SimpleNamespace(**row) for row in self.processor.query(sql)]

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
        where = f"name = '{name}' AND {IS_NOT_SAMPLE}"
        return self.rows(f"SELECT id, ts, dur, depth FROM slice WHERE {where} ORDER BY ts")

    def args(self, item):
        """A slice's args, under the names that both layouts share."""
        value = "coalesce(int_value, real_value, string_value)"
        joined = f"slice JOIN args USING (arg_set_id) WHERE slice.id = {item.id}"
        pairs = self.tuples(f"SELECT key, {value} AS value FROM {joined}")
        return {key.removeprefix("debug."): value for key, value in pairs}

    def arrows(self):
        """The names at the ends of each arrow. One that ends on `resumed` counts for its call."""
        return sorted(
            self.tuples(f"""
                SELECT a.name AS source, iif(b.name = 'resumed', parent.name, b.name) AS target
                FROM flow JOIN {FULLY_NAMED_SLICES} a ON a.id = slice_out
                JOIN {FULLY_NAMED_SLICES} b ON b.id = slice_in
                LEFT JOIN slice parent ON parent.id = b.parent_id""")
        )

    def calls(self):
        on_thread = "slice JOIN thread_track t ON t.id = track_id"
        is_call = "slice.name GLOB 'cu*' OR slice.name GLOB 'hip*' OR slice.name GLOB 'ze*'"
        where = f"({is_call}) AND {IS_NOT_SAMPLE}"
        return self.column(f"SELECT slice.name FROM {on_thread} WHERE {where} ORDER BY ts, depth")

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
            WHERE category IS NOT 'host_sample' ORDER BY ts""")
        return [Stacked(it.name, frames(sites[it.callsite_id]), it.weight or 0) for it in events]

    def totals(self, mark="Recording ended"):
        """The counts on each such instant, added up."""
        joined = f"slice JOIN args USING (arg_set_id) WHERE slice.name = '{mark}'"
        pairs = self.tuples(f"SELECT key, sum(int_value) AS n FROM {joined} GROUP BY 1")
        return {key.removeprefix("debug."): value for key, value in pairs}

    def gpu_counters(self, gpu=None):
        """The values of each GPU counter, in order of time."""
        values = {}
        for it in self.rows("SELECT * FROM gpufetto_counter"):
            if gpu in (None, it.gpu):
                values.setdefault(it.name, []).append(it.value)
        return values

    def notices(self):
        return " | ".join(self.column("SELECT name FROM slice WHERE category = 'gpufetto'"))

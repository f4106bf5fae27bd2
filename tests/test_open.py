"""`gpufetto open`: what it serves, to whom, and what the UI then shows first."""

import http.client
import json
import re
import urllib.parse

import pytest
from harness import GPUFETTO, ROOT
from harness.lab import finish

# Long before and after the GPU's work, the program does something else.
WORK = """
    init(); nvtx().mark(b"started"); time.sleep(0.3)
    for _ in range(2): launch("gemm", duration=3 * MS); sync(); time.sleep(0.01)
    time.sleep(0.3); nvtx().mark(b"ended")"""

SHOWN = """() => {
  const shown = (node) => (node.expanded || node.headless ? node.children : []);
  const names = (node) => [node.name, ...shown(node).flatMap(names)];
  const workspace = app.trace.workspace, view = app.trace.timeline.visibleWindow.toTimeSpan();
  return [workspace.children.flatMap(names), workspace.pinnedTracks.map((track) => track.name),
          String(view.start), String(view.end)];
}"""


class Server:
    def __init__(self, lab, path, ui="https://ui.example"):
        command = [GPUFETTO, "open", path, "--ui", ui, "--port", "0"]
        self.process = lab.spawn(*command, env={"SSH_CONNECTION": "1", "BROWSER": ""})
        self.said = [self.process.stderr.readline().strip() for _ in range(5)]
        self.link = self.said[3]

    def get(self, url, **headers):
        address = urllib.parse.urlsplit(url)
        connection = http.client.HTTPConnection(address.netloc)
        connection.request("GET", address.path, headers=headers)
        return connection.getresponse()

    def parameters(self):
        address, query = self.get(self.link).headers["Location"].split("?")
        assert address == "https://ui.example/#!/"
        return dict(urllib.parse.parse_qsl(query))

    def commands(self, name):
        commands = json.loads(self.parameters()["startupCommands"])
        return [command["args"] for command in commands if command["id"] == f"dev.perfetto.{name}"]


def test_a_real_browser_lands_on_the_work_with_its_rows_unfolded(lab, ui):
    lab.layout = "track-event"
    first, second = lab.record(WORK).work()
    server = Server(lab, lab.output, ui.url)
    # The UI's policy allows only port 9001, which is not this test's to take.
    page = ui.page(server.link, bypass_csp=True)
    rows, pinned, start, end = page.evaluate(SHOWN)
    page.close()
    assert "Stream 7" in rows and pinned == ["Why the GPU was idle"]
    work = second.ts + second.dur - first.ts
    assert int(start) <= first.ts and second.ts + second.dur <= int(end) < int(start) + 1.5 * work
    finish(server.process)


def test_the_link_is_short_and_only_the_ui_gets_the_file(lab):
    lab.run(*lab.record_command(WORK))
    server = Server(lab, lab.output)
    assert server.said[1].startswith("ssh -N -L ") and len(server.link) < 60
    assert "local network" in server.said[4] and f"drop {lab.output} on" in server.said[4]
    address = server.parameters()["url"]
    root = server.link.rsplit("/", 1)[0]
    assert server.get(address, Origin="https://elsewhere.example").status == 404
    assert server.get(f"{root}/trace.pftrace", Origin="https://ui.example").status == 404
    assert server.get(f"{root}/").status == 404
    assert server.get(address, Origin="https://ui.example").read() == lab.output.read_bytes()
    finish(server.process)


def assert_zooms_to_the_work(server, trace):
    work = "SELECT min(ts) AS a, max(ts + dur) AS b FROM gpufetto_work"
    (first, last), (start, end) = trace.tuples(
        f"{work} UNION ALL SELECT trace_start(), trace_end()"
    )
    view = [int(server.parameters()[name]) for name in ["visStart", "visEnd"]]
    margin = (last - first) // 25
    assert view == [max(start, first - margin), min(end, last + margin)]


def test_the_view_is_found_in_either_layout_and_through_traced(each):
    trace = each.record(WORK)
    assert_zooms_to_the_work(Server(each, each.output), trace)
    each.start_traced()
    program = each.dormant("init()")
    each.wait_for_producers()
    session = each.session()
    program.do("storm(3000), sync()")
    trace = session.stop().load()
    server = Server(each, session.path)
    assert_zooms_to_the_work(server, trace)
    ((unfolded, _),) = server.commands("ExpandTracksByRegex")
    assert re.search(unfolded, f"python {program.pid}")
    assert not re.search(unfolded, f"python 1{program.pid}")


def test_a_file_of_format_1_opens_at_its_work(lab):
    path = ROOT / "tests/data/format-1.pftrace"
    assert_zooms_to_the_work(Server(lab, path), lab.load(path))


def test_a_large_trace_is_not_held_up_for_its_idle_time(lab):
    lab.run(*lab.record_command("init(); storm(31_000, period=20 * US); sync()"))
    server = Server(lab, lab.output)
    assert server.commands("ExpandTracksByRegex") and "visStart" in server.parameters()
    assert server.commands("RunQuery") == server.commands("AddDebugSliceTrack") == []


@pytest.mark.parametrize(("streams", "is_pinned"), [(3, False), (14, True)])
def test_the_launching_thread_is_pinned_above_a_screen_of_rows(lab, streams, is_pinned):
    lab.layout = "gpu"
    source = f"init(); [launch(stream=n + 1) for n in range({streams})]; sync(); print(os.getpid())"
    pid = int(lab.run(*lab.record_command(source)).stdout)
    pins = [pattern for pattern, _ in Server(lab, lab.output).commands("PinTracksByRegex")]
    paths = [f"python a.py {pid}", f"python a.py {pid} > python {pid}"]
    pinned = [path for path in paths if any(re.search(pattern, path) for pattern in pins)]
    assert pinned == paths[1:] * is_pinned


def test_a_file_that_is_not_ours_gets_a_plain_link_and_a_cut_one_what_is_whole(lab):
    assert list(Server(lab, ROOT / "tests/data/kineto.json").parameters()) == ["url"]
    lab.run(*lab.record_command(WORK, "--no-compress"))
    lab.output.write_bytes(lab.output.read_bytes()[:-3])
    assert "visStart" in Server(lab, lab.output).parameters()

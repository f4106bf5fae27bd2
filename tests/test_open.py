"""`gpufetto open`: what it serves, to whom, and what the UI then shows first."""

import http.client
import json
import os
import re
import shutil
import socket
import urllib.parse

import pytest
from harness import GPUFETTO, ROOT, wait_for
from harness.lab import finish

TRACE = ROOT / "tests/data/format-1/demo-track-event.pftrace"
OTHER_USER = 4321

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
    """Runs `gpufetto open` as if over ssh, where it prints its link and starts no browser."""

    def __init__(self, lab, path, ui="https://ui.example", gpufetto=(GPUFETTO,)):
        command = [*gpufetto, "open", path, "--ui", ui, "--port", "0"]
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


class LocalServer(Server):
    """Runs `gpufetto open` with a fake browser, which only writes down its command line."""

    def __init__(self, lab, path):
        browser, arguments = lab.folder / "browser", lab.folder / "arguments"
        browser.write_text(f'#!/bin/sh\necho "$@" >{arguments}\n')
        browser.chmod(0o700)
        command = [GPUFETTO, "open", path, "--ui", "https://ui.example", "--port", "0"]
        self.process = lab.spawn(*command, env={"BROWSER": str(browser)})
        self.printed_link = [self.process.stderr.readline().strip() for _ in range(2)][1]
        self.link = wait_for(lambda: arguments.exists() and arguments.read_text().strip())


def need_root():
    if os.geteuid() != 0:
        pytest.skip("only root can act as another user")


def get_as_another_user(lab, link):
    source = f"""
        import encodings.idna, http.client, urllib.parse
        os.setuid({OTHER_USER})
        address = urllib.parse.urlsplit({link!r})
        connection = http.client.HTTPConnection(address.netloc)
        connection.request("GET", address.path)
        response = connection.getresponse()
        print(response.status, response.getheaders(), response.read())"""
    return lab.run(*lab.program(source)).stdout


def test_a_real_browser_lands_on_the_work_with_its_rows_unfolded(lab, ui):
    lab.layout = "track-event"
    first, second = lab.record(WORK).work()
    server = Server(lab, lab.output, ui.url)
    # The UI's content security policy allows only port 9001, which another program may be using.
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


def test_the_browser_gets_the_file_with_no_secret_on_its_command_line(lab):
    server = LocalServer(lab, TRACE)
    address = server.parameters()["url"]
    secret = urllib.parse.urlsplit(address).path.split("/")[1]
    assert secret in server.printed_link and secret not in server.link
    assert server.get(f"{server.link}/{TRACE.name}", Origin="https://ui.example").status == 404
    assert server.get(address, Origin="https://ui.example").read() == TRACE.read_bytes()
    finish(server.process)


def test_the_browsers_link_is_of_no_use_to_another_user_but_the_printed_one_is(lab):
    need_root()
    server = LocalServer(lab, TRACE)
    secret = server.printed_link.rsplit("/", 1)[1]
    # The user's own browser is connected meanwhile.
    address = urllib.parse.urlsplit(server.link)
    with socket.create_connection((address.hostname, address.port)):
        refusal = get_as_another_user(lab, server.link)
    assert refusal.startswith("403") and "terminal" in refusal and secret not in refusal
    redirect = get_as_another_user(lab, server.printed_link)
    assert redirect.startswith("302") and f"{secret}/{TRACE.name}" in redirect


def test_unused_connections_do_not_hold_the_browser_up(lab):
    server = Server(lab, TRACE)
    address = urllib.parse.urlsplit(server.link)
    for number in range(300):
        connection = socket.create_connection((address.hostname, address.port))
        lab.cleanup.enter_context(connection).sendall(b"GET /"[: number % 6])
    answer = server.get(server.parameters()["url"], Origin="https://ui.example")
    assert answer.read() == TRACE.read_bytes()
    finish(server.process)


def test_a_malformed_request_is_dropped_and_a_cookie_need_not_be_utf_8(lab):
    server = Server(lab, TRACE)
    address = urllib.parse.urlsplit(server.link)
    with socket.create_connection((address.hostname, address.port)) as connection:
        connection.sendall(b"\x16\x03\x01 is how TLS starts\r\n\r\n")
        assert connection.recv(1) == b""
    answer = server.get(server.parameters()["url"], Origin="https://ui.example", Cookie=b"a=\xff")
    assert answer.read() == TRACE.read_bytes()
    finish(server.process)


def test_the_file_is_served_when_no_thread_can_be_started(lab):
    need_root()
    # The limit on processes does not apply to root, so `open` runs as another user.
    lab.folder.chmod(0o755)
    copy, trace = (shutil.copy(path, lab.folder) for path in [GPUFETTO, TRACE])
    limited = ["setpriv", f"--reuid={OTHER_USER}", "prlimit", "--nproc=1", copy]
    server = Server(lab, trace, gpufetto=limited)
    assert "panicked" not in " ".join(server.said)
    answer = server.get(server.parameters()["url"], Origin="https://ui.example")
    assert answer.read() == TRACE.read_bytes()
    assert finish(server.process).stderr == ""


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
    assert_zooms_to_the_work(Server(lab, TRACE), lab.load(TRACE))


def test_a_large_trace_is_not_held_up_for_its_idle_time(lab):
    lab.run(*lab.record_command("init(); storm(31_000, period=20 * US); sync()"))
    server = Server(lab, lab.output)
    assert server.commands("ExpandTracksByRegex") and "visStart" in server.parameters()
    assert server.commands("RunQuery") == server.commands("AddDebugSliceTrack") == []


@pytest.mark.parametrize(("streams", "is_pinned"), [(3, False), (14, True)])
def test_the_launching_thread_is_pinned_above_a_screen_of_rows(lab, streams, is_pinned):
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

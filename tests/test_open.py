"""`gpufetto open`: what it serves, and to whom."""

import gzip
import os
import shutil
import socket
import urllib.parse

import pytest
from harness import GPUFETTO, ROOT, wait_for
from harness.lab import finish
from harness.server import Server

TRACE = ROOT / "tests/data/kernel-metrics/ten-kernels.pftrace"
WORK = 'init(); launch("gemm"); sync()'
OTHER_USER = 4321


class LocalServer(Server):
    """Runs `gpufetto open` with a fake browser, which only writes down its command line."""

    def __init__(self, lab, path):
        browser, arguments = lab.folder / "browser", lab.folder / "arguments"
        browser.write_text(f'#!/bin/sh\necho "$@" >{arguments}\n')
        browser.chmod(0o700)
        command = [GPUFETTO, "open", path, "--ui", "https://ui.example", "--port", "0"]
        self.lab = lab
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


def test_the_link_is_short_and_only_the_ui_gets_the_file(lab):
    lab.run(*lab.record_command(WORK))
    server = Server(lab, lab.output)
    assert server.said[1].startswith("ssh -N -L ") and len(server.link) < 60
    assert "convert --annotate" in server.said[4]
    recorded = lab.output.read_bytes()
    address = server.parameters()["url"]
    root = server.link.rsplit("/", 1)[0]
    assert server.get(address, Origin="https://elsewhere.example").status == 404
    assert server.get(f"{root}/trace.pftrace", Origin="https://ui.example").status == 404
    assert server.get(f"{root}/").status == 404
    assert server.get(address, Origin="https://ui.example").read().endswith(recorded)
    finish(server.process)
    assert lab.output.read_bytes() == recorded


def test_the_browser_gets_the_file_with_no_secret_on_its_command_line(lab):
    server = LocalServer(lab, TRACE)
    address = server.parameters()["url"]
    secret = urllib.parse.urlsplit(address).path.split("/")[1]
    assert secret in server.printed_link and secret not in server.link
    assert server.get(f"{server.link}/{TRACE.name}", Origin="https://ui.example").status == 404
    assert server.load().count() > 0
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
    assert server.load().count() > 0
    finish(server.process)


def test_a_malformed_request_is_dropped_and_a_cookie_need_not_be_utf_8(lab):
    server = Server(lab, TRACE)
    address = urllib.parse.urlsplit(server.link)
    with socket.create_connection((address.hostname, address.port)) as connection:
        connection.sendall(b"\x16\x03\x01 is how TLS starts\r\n\r\n")
        assert connection.recv(1) == b""
    answer = server.get(server.parameters()["url"], Origin="https://ui.example", Cookie=b"a=\xff")
    assert answer.status == 200 and answer.read()
    finish(server.process)


def test_the_file_is_served_when_no_thread_can_be_started(lab):
    need_root()
    # The limit on processes does not apply to root, so `open` runs as another user.
    lab.folder.chmod(0o755)
    copy, trace = (shutil.copy(path, lab.folder) for path in [GPUFETTO, TRACE])
    limited = ["setpriv", f"--reuid={OTHER_USER}", "prlimit", "--nproc=1", copy]
    server = Server(lab, trace, command=[*limited, "open"])
    assert "panicked" not in " ".join(server.said)
    assert server.fetch() == TRACE.read_bytes()
    assert finish(server.process).stderr == ""


def test_a_file_that_cannot_be_analysed_is_served_as_it_is(lab):
    path = lab.folder / "notes.txt"
    path.write_text("The UI may know this format.")
    server = Server(lab, path)
    assert "without steps or findings" in server.said[0] and list(server.parameters()) == ["url"]
    assert server.fetch() == path.read_bytes()


def test_a_trace_that_is_cut_short_or_packed_in_gzip_gets_its_overlay(lab):
    lab.run(*lab.record_command(WORK, "--no-compress"))
    whole = lab.output.read_bytes()
    for data in [whole[:-3], gzip.compress(whole)]:
        lab.output.write_bytes(data)
        trace = Server(lab, lab.output).load()
        assert trace.count() == 1
        assert trace.value("SELECT count() FROM slice WHERE category = 'gpufetto.phase'") > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["open", TRACE, "--finding", "9"], "there is no finding 9; the report has"),
        (["open", TRACE, "--at", "1h"], "3600.000000s is after the trace, which ends at"),
        (["open", "/dev/null"], "/dev/null is not a file or a folder"),
        (["report", "-", "--open"], "standard input cannot be shown"),
    ],
)
def test_a_place_or_an_input_that_cannot_be_shown_is_an_error(lab, arguments, message):
    assert message in lab.gpufetto(*arguments, "--port", "0", status=1).stderr

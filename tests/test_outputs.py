"""A trace is kept wherever it is sent, and the user is told where it is."""

import os
import pathlib
import pty
import re
import signal
import socket
import subprocess

import pytest
from harness import GPUFETTO, LIBRARY, ROOT, wait_for
from harness.lab import Puppet, finish, need_ftrace
from harness.trace import FTRACE_GAPS

SAMPLE = ROOT / "tests/data/kineto.json"
WORK = "init(); launch('gemm'); sync()"
RANKS = ["RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"]
# This waits until the trace has its real name, at which point no hidden file is left beside it.
PUBLISHED = "wait_for(lambda: os.listdir('out') == ['trace.pftrace'])"
WRITERS = ["record", "system", "api", "convert"]
# Under this prefix root stays root, but has to obey file permissions like any other user.
OBEYING_PERMISSIONS = ["setpriv", "--bounding-set", "-dac_override"] if os.geteuid() == 0 else []


@pytest.fixture(autouse=True)
def output_folder_and_library(lab):
    lab.output = lab.folder / "out/trace.pftrace"
    lab.output.parent.mkdir()
    lab.env = {key: value for key, value in lab.env.items() if key not in RANKS}
    lab.env["GPUFETTO_LIBRARY"] = str(LIBRARY)


def command_for(lab, writer, before="pass", after="pass"):
    """Returns a command that writes a trace, and runs `before` and `after` while that is open."""
    if writer == "convert":
        feed = f"""
            import subprocess
            words = [{str(GPUFETTO)!r}, "convert", "-", "-o", {str(lab.output)!r}]
            convert = subprocess.Popen(words, stdin=subprocess.PIPE)
            # This is more than a pipe holds, so the write returns only when convert is reading.
            convert.stdin.write(open({str(SAMPLE)!r}, "rb").read() + b" " * 2**21)
            {before}; {after}
            convert.stdin.close(); sys.exit(convert.wait())"""
        return lab.program(feed)
    if writer == "api":
        return lab.program(f"""
            import gpufetto; init()
            with gpufetto.record({str(lab.output)!r}):
                {before}; {WORK}; {after}""")
    if writer == "system":
        need_ftrace(lab)
    flags = ["--system"] * (writer == "system")
    return lab.record_command(f"{before}; {WORK}; {after}", *flags)


def clear_output_folder(writer, then="pass"):
    """Returns code that clears the output's folder. For `system` and `api`, it first waits until
    the trace has its real name."""
    wait = {"system": PUBLISHED, "api": f"gpufetto.mark('begun'); {PUBLISHED}"}.get(writer, "pass")
    return f"{wait}; __import__('shutil').rmtree('out'); os.mkdir('out'); {then}"


def has_work(lab, path):
    return lab.load(path, tolerating=FTRACE_GAPS).count("kind = 'kernel'") > 0


def kernels(lab, path):
    return [item.name for item in lab.load(path).work()]


def files(lab):
    return sorted(path.name for path in lab.output.parent.iterdir())


def kept_as(stderr):
    return re.findall(r"this trace is kept as (.*)", stderr)[-1]


def mounted(lab, source):
    """Returns a prefix that shows a command `source` at the output's path, as `docker -v` does."""
    lab.output.touch()
    script = 'mount --bind "$1" "$2" && shift 2 && exec "$@"'
    prefix = ["unshare", "--mount", "sh", "-c", script, "sh", source, lab.output]
    if lab.run(*prefix, "true", status=None).returncode != 0:
        pytest.skip("bind mounts are not permitted here")
    return prefix


@pytest.fixture
def host_file(lab):
    path = lab.folder / "on-the-host"
    path.write_text("older" * 100_000)
    return path


@pytest.mark.parametrize("writer", [*WRITERS, "demo"])
def test_a_mounted_file_gets_the_trace(lab, host_file, writer):
    command = [GPUFETTO, "demo", "-o", lab.output] if writer == "demo" else command_for(lab, writer)
    stderr = lab.run(*mounted(lab, host_file), *command).stderr
    assert "cannot" not in stderr and files(lab) == ["trace.pftrace"]
    assert has_work(lab, host_file) and b"olderolder" not in host_file.read_bytes()


def test_a_mounted_file_has_the_trace_when_record_is_killed(lab, host_file):
    program = lab.dormant(WORK, under=[*mounted(lab, host_file), *lab.record_command([])])
    wait_for(lambda: host_file.stat().st_size < 500_000 and files(lab)[0] == "trace.pftrace")
    program.process.kill()
    program.finish(status=-signal.SIGKILL)
    assert lab.load(host_file).calls()


def test_a_mounted_file_survives_an_empty_run_and_a_failed_one(lab, host_file):
    prefix, older = mounted(lab, host_file), host_file.read_bytes()
    lab.run(*prefix, *lab.record_command(["true"]))
    assert host_file.read_bytes() == older
    lab.run(*prefix, *command_for(lab, "record", after="sys.exit(7)"), status=7)
    assert lab.output.with_name("trace.pftrace.previous").read_bytes() == older
    assert kernels(lab, host_file) == ["gemm"]


def test_a_mounted_file_on_a_full_disk_leaves_the_trace_beside_it(lab):
    prefix = mounted(lab, SAMPLE)
    (lab.folder / "small").mkdir()
    fill = """
        mount -t tmpfs -o size=4k none small; touch small/file; head -c 4096 /dev/zero >small/all
        mount --bind small/file out/trace.pftrace; exec "$@" """
    command = command_for(lab, "record")
    stderr = lab.run(*prefix, "sh", "-ec", fill, "sh", *command, status=1).stderr
    assert "No space left" in stderr and kernels(lab, kept_as(stderr)) == ["gemm"]


@pytest.mark.parametrize("writer", WRITERS)
def test_a_writable_file_in_a_read_only_folder_gets_the_trace(lab, writer):
    lab.output.write_text("older")
    lab.output.parent.chmod(0o500)
    lab.cleanup.callback(lab.output.parent.chmod, 0o700)
    assert "denied" in lab.run(*OBEYING_PERMISSIONS, "touch", "out/other", status=1).stderr
    lab.run(*OBEYING_PERMISSIONS, *command_for(lab, writer))
    assert has_work(lab, lab.output)
    assert not [*lab.folder.glob(".gpufetto*"), *lab.folder.glob("*.previous")]


@pytest.mark.parametrize("writer", WRITERS)
def test_a_trace_whose_path_became_a_folder_is_kept_beside_it(lab, writer):
    command = command_for(
        lab, writer, before=clear_output_folder(writer, then="os.mkdir('out/trace.pftrace')")
    )
    # The API could only report this by raising an error, and it does not, since its trace is whole.
    stderr = lab.run(*command, status=0 if writer == "api" else 1).stderr
    assert "Is a directory" in stderr and f"wrote {lab.output} " not in stderr
    assert files(lab) == ["trace.2.pftrace", "trace.pftrace"]
    assert has_work(lab, kept_as(stderr))


def test_the_programs_failure_outranks_a_misplaced_trace(lab):
    command = command_for(lab, "record", "os.mkdir('out/trace.pftrace')", "sys.exit(7)")
    stderr = lab.run(*command, status=7).stderr
    assert f"wrote {kept_as(stderr)} (" in stderr


@pytest.mark.parametrize("writer", WRITERS)
def test_a_program_that_clears_the_output_folder_still_gets_its_trace(lab, writer):
    lab.run(*command_for(lab, writer, before=clear_output_folder(writer)))
    assert files(lab) == ["trace.pftrace"] and has_work(lab, lab.output)


def test_a_trace_whose_folder_is_deleted_is_kept_in_the_temporary_one(lab):
    delete = f"{PUBLISHED}; __import__('shutil').rmtree('out'); launch('last'); sync()"
    stderr = lab.run(*command_for(lab, "record", after=delete), status=1).stderr
    assert kept_as(stderr) == str(lab.folder / "trace.2.pftrace")
    assert kernels(lab, kept_as(stderr)) == ["gemm", "last"]


def test_the_summary_follows_a_trace_that_is_moved(lab):
    command = command_for(lab, "record", after=f"{PUBLISHED}; os.rename('out', 'moved')")
    moved = lab.folder / "moved/trace.pftrace"
    assert f"wrote {moved} (" in lab.run(*command).stderr
    assert kernels(lab, moved) == ["gemm"]


def start_recording(lab, writer):
    """Starts a program that records to the output, and returns once the output is open."""
    if writer == "record":
        return lab.dormant("init()", under=lab.record_command([]))
    enter = f"recording = gpufetto.record({str(lab.output)!r}); recording.__enter__()"
    return lab.dormant(f"import gpufetto; init(); {enter}", under=[])


@pytest.mark.parametrize("has_older", [False, True])
@pytest.mark.parametrize("writer", ["record", "api"])
def test_overlapping_recordings_are_both_kept_even_if_one_ends_first(lab, writer, has_older):
    if has_older:
        lab.output.write_text("older")
    programs = {name: start_recording(lab, writer) for name in ["first", "second"]}
    said = ""
    for name, program in programs.items():
        program.do(f"launch('{name}'), sync()")
        said += program.finish().stderr
    assert files(lab) == ["trace.2.pftrace", "trace.pftrace"]
    assert "another writer has it" in said
    found = [kernels(lab, path) for path in [lab.output, kept_as(said)]]
    assert sorted(found) == [["first"], ["second"]]


def test_convert_refuses_the_file_of_a_running_recording(lab):
    running = start_recording(lab, "record")
    running.do("launch('first'), sync()")
    wait_for(lab.output.exists)
    refused = lab.gpufetto("convert", SAMPLE, "-o", lab.output, status=1)
    running.finish()
    assert "give the output another name" in refused.stderr
    assert files(lab) == ["trace.pftrace"] and kernels(lab, lab.output) == ["first"]


@pytest.mark.parametrize("writer", ["record", "system", "api"])
def test_a_running_recording_keeps_its_file(lab, writer):
    running = start_recording(lab, "record")
    running.do("launch('first'), sync()")
    wait_for(lab.output.exists)
    stderr = lab.run(*command_for(lab, writer)).stderr
    running.finish()
    assert kernels(lab, lab.output) == ["first"] and has_work(lab, kept_as(stderr))
    assert writer == "api" or f"wrote {kept_as(stderr)} (" in stderr


@pytest.mark.parametrize("has_older", [False, True])
def test_ranks_that_start_at_one_instant_each_keep_a_trace(lab, has_older):
    if has_older:
        lab.output.write_text("older")
    gate, opener = os.pipe()
    source = f"""
        import gpufetto; init(); print("ready"); os.read({gate}, 1)
        with gpufetto.record({str(lab.output)!r}):
            launch(sys.argv[1]); sync(); print("ready"); input()"""
    names = [f"rank{rank}" for rank in range(6)]
    ranks = [Puppet(lab.spawn(*lab.program(source), name, pass_fds=[gate])) for name in names]
    os.close(gate), os.close(opener)
    for rank in [Puppet(rank.process) for rank in ranks]:
        finish(rank.process, input="\n")
    assert sorted(kernels(lab, path) for path in lab.output.parent.iterdir()) == [
        [name] for name in names
    ]


@pytest.mark.parametrize(
    ("fork", "ending", "status"),
    [
        ("os.fork()", "os.kill(os.getpid(), 9)", -9),
        # `_Fork` runs no fork handlers.
        ("c.PyDLL(None)._Fork()", "pass", 0),
    ],
)
def test_a_name_is_free_once_its_writer_is_gone_though_a_child_lives(lab, fork, ending, status):
    linger = f"{fork} == 0 and os._exit(len(os.read(0, 1)))"
    first = lab.spawn(*command_for(lab, "api", after=f"{PUBLISHED}; {linger}; {ending}"))
    assert first.wait() == status
    os.killpg(first.pid, 0)
    lab.run(*lab.record_command("init(); launch('again'); sync()"))
    assert files(lab) == ["trace.pftrace"] and kernels(lab, lab.output) == ["again"]


def start_converting(lab):
    """Returns a `convert` that waits for the end of its input, and the `stat` of its output."""
    convert = lab.spawn(GPUFETTO, "convert", "-", "-o", lab.output)
    # This is more than a pipe holds, so the write returns only when `convert` is reading.
    convert.stdin.write(SAMPLE.read_text() + " " * 2**21)
    convert.stdin.flush()
    descriptors = pathlib.Path(f"/proc/{convert.pid}/fd").iterdir()
    # The kernel lists a file that has no name as "FOLDER/#INODE (deleted)".
    (unnamed,) = [path for path in descriptors if f"{lab.output.parent}/#" in os.readlink(path)]
    return convert, unnamed.stat()


def test_convert_names_the_file_that_it_wrote_and_makes_no_copy(lab):
    convert, written = start_converting(lab)
    finish(convert)
    assert lab.output.stat().st_ino == written.st_ino and lab.output.stat().st_mode & 0o777 == 0o600
    assert files(lab) == ["trace.pftrace"] and has_work(lab, lab.output)


def test_a_killed_convert_leaves_nothing_behind(lab):
    convert, _ = start_converting(lab)
    convert.kill()
    convert.wait()
    assert files(lab) == []


def test_a_dangling_link_is_replaced(lab):
    lab.output.symlink_to("nowhere")
    assert lab.record(WORK).count() == 1 and files(lab) == ["trace.pftrace"]


@pytest.mark.parametrize(("writer", "variable"), list(zip(WRITERS, RANKS, strict=True)))
def test_a_path_can_name_the_rank_and_the_host(lab, writer, variable):
    lab.output = lab.output.with_name("%h-%r-%%r-%x-100%")
    stderr = lab.run(*command_for(lab, writer), env={variable: "3"}).stderr
    name = f"{socket.gethostname()}-3-%r-%x-100%"
    assert files(lab) == [name] and has_work(lab, lab.output.with_name(name))
    assert writer == "api" or f"wrote {lab.output.with_name(name)} (" in stderr


@pytest.mark.parametrize("writer", ["record", "api"])
def test_a_path_can_name_the_writers_pid_and_no_rank_is_rank_0(lab, writer):
    lab.output = lab.output.with_name("%p.%r")
    process = lab.spawn(*command_for(lab, writer))
    finish(process)
    assert files(lab) == [f"{process.pid}.0"]


PRINTS_AND_WORKS = f"print('before'); {WORK}; time.sleep(0.3); print('after')"


@pytest.mark.parametrize("path", ["/dev/stdout", "/dev/fd/1"])
def test_a_trace_on_a_pipe_sends_the_programs_output_to_stderr(lab, path):
    copy, lab.output = lab.output, path
    result = lab.run(*lab.record_command(PRINTS_AND_WORKS), text=False, errors=None, input=b"")
    copy.write_bytes(result.stdout)
    assert b"before\nafter\n" in result.stderr and kernels(lab, copy) == ["gemm"]


@pytest.mark.parametrize("writer", ["record", "system"])
def test_a_trace_in_the_file_that_stdout_goes_to_loses_neither(lab, writer):
    with lab.output.open("w+b") as file:
        stderr = lab.run(*command_for(lab, writer, "print('hello')"), stdout=file).stderr
        assert file.read() == lab.output.read_bytes()
    assert "hello\n" in stderr and has_work(lab, lab.output)


def test_a_log_that_stdout_appends_to_is_not_replaced(lab):
    lab.output.write_text("log")
    with lab.output.open("a") as log:
        stderr = lab.run(*lab.record_command(PRINTS_AND_WORKS), stdout=log, status=1).stderr
    assert "has other data in it" in stderr and lab.output.read_text() == "log"


@pytest.mark.parametrize("path", ["/dev/stderr", "/dev/stdout"])
def test_a_trace_on_the_pipe_of_stderr_is_refused(lab, path):
    lab.output = path
    command = lab.record_command(["touch", "ran"])
    assert "it is standard error" in lab.run(*command, stderr=subprocess.STDOUT, status=1).stdout
    assert not (lab.folder / "ran").exists()


@pytest.mark.parametrize("path", ["/dev/stdout", "/dev/tty"])
def test_a_trace_on_the_terminal_is_refused(lab, path):
    lab.output = path
    terminal, device = pty.openpty()
    command = ["setsid", "--ctty", "--wait", *lab.record_command(["true"])]
    assert lab.spawn(*command, stdin=device, stdout=device, stderr=device).wait() == 1
    assert b"it is standard error" in os.read(terminal, 1000)


@pytest.mark.parametrize("stream", ["output", "error"])
def test_the_api_refuses_the_programs_own_streams(lab, stream):
    lab.output = f"/dev/std{stream[:3]}"
    result = lab.run(*command_for(lab, "api"), status=1)
    assert f"it is standard {stream}" in result.stderr and result.stdout == ""


def test_dev_null_takes_the_trace_and_the_programs_output_alike(lab):
    lab.output = "/dev/null"
    command = lab.record_command(PRINTS_AND_WORKS)
    stderr = lab.run(*command, stdout=subprocess.DEVNULL).stderr
    assert "1 kernel" in stderr and "before" not in stderr
    lab.run(*command, stderr=subprocess.DEVNULL)

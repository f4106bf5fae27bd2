"""Tests the files that pip installs beside the executable."""

from harness import GPUFETTO, ROOT
from harness.build import compile_c


def test_python_records_with_the_library_in_the_package(lab, package):
    program = lab.program(f"""
        import gpufetto
        init()
        with gpufetto.record("{lab.output}"), gpufetto.range("step"):
            launch("gemm"); sync()
        print(gpufetto.__file__)""")[-1]
    env = {"PYTHONPATH": f"{ROOT}/tests/standin"}
    result = lab.run(GPUFETTO.parent / "python", program, env=env)
    assert result.stdout == f"{package}/__init__.py\n"
    assert [(item.name, item.range_name) for item in lab.load().work()] == [("gemm", "step")]


def test_c_builds_against_the_packages_header_and_library(lab, package):
    flags = [f"-I{package}/include", package / "libgpufetto.so"]
    lab.run(compile_c(ROOT / "tests/c_api.c", lab.folder / "c_api", *flags), lab.output)
    assert len(lab.load().slices("step")) == 1


def test_it_has_its_licence_and_is_marked_as_typed(package):
    (licence,) = package.parent.glob("gpufetto-*.dist-info/licenses/LICENSE")
    assert licence.read_bytes() == (ROOT / "LICENSE").read_bytes()
    assert (package / "py.typed").exists()

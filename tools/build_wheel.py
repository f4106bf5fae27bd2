#!/usr/bin/env python3
"""Builds the wheel, with the command line and the shared library, into dist/."""

import base64
import hashlib
import json
import platform
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def stripped(path: Path) -> bytes:
    with tempfile.NamedTemporaryFile() as copy:
        subprocess.run(["strip", "-o", copy.name, path], check=True)
        return Path(copy.name).read_bytes()


def record_line(name: str, content: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
    return f"{name},sha256={digest},{len(content)}\n"


def main(folder: Path) -> None:
    subprocess.run(["cargo", "build", "--release", "--locked"], cwd=ROOT, check=True)
    command = ["cargo", "metadata", "--no-deps", "--format-version=1"]
    cargo = json.loads(subprocess.check_output(command, cwd=ROOT))
    package, built = cargo["packages"][0], Path(cargo["target_directory"]) / "release"

    # It runs with the C library that it was built on, and any newer one.
    glibc = platform.libc_ver()[1].replace(".", "_")
    tag = f"py3-none-manylinux_{glibc}_{platform.machine()}"
    stem = f"gpufetto-{package['version']}"
    metadata = (
        f"Metadata-Version: 2.4\nName: gpufetto\nVersion: {package['version']}\n"
        f"Summary: {package['description']}\nLicense-Expression: {package['license']}\n"
        "License-File: LICENSE\nRequires-Python: >=3.9\nDescription-Content-Type: text/markdown\n\n"
    )
    wheel = f"Wheel-Version: 1.0\nGenerator: gpufetto\nRoot-Is-Purelib: false\nTag: {tag}\n"
    sources = (path for path in (ROOT / "python/gpufetto").iterdir() if path.is_file())
    files = {f"gpufetto/{path.name}": path.read_bytes() for path in sorted(sources)} | {
        "gpufetto/libgpufetto.so": stripped(built / "libgpufetto.so"),
        "gpufetto/include/gpufetto.h": (ROOT / "include/gpufetto.h").read_bytes(),
        f"{stem}.data/scripts/gpufetto": stripped(built / "gpufetto"),
        f"{stem}.dist-info/licenses/LICENSE": (ROOT / "LICENSE").read_bytes(),
        f"{stem}.dist-info/METADATA": metadata.encode() + (ROOT / "README.md").read_bytes(),
        f"{stem}.dist-info/WHEEL": wheel.encode(),
    }
    record = f"{stem}.dist-info/RECORD"
    lines = [record_line(name, content) for name, content in files.items()]
    files[record] = "".join([*lines, f"{record},,\n"]).encode()

    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{stem}-{tag}.whl"
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (0o100755 if "/scripts/" in name else 0o100644) << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
    print(path)


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else ROOT / "dist")

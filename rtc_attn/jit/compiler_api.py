"""The C interface that NVRTC and hipRTC share. It imports nothing of ours, so that it also runs as a script.

The script is hipRTC's child process: it reads a JSON request, and writes the code to stdout and the log to stderr.
"""

import ctypes
import json
import os
import sys
from collections.abc import Collection
from pathlib import Path


class StatusError(RuntimeError):
    """A call to a compiler failed."""


def call(library: ctypes.CDLL, function: str, *arguments: object) -> None:
    if status := library[function](*arguments):
        raise StatusError(f"{function} gave error {status}")


def _strings(texts: Collection[str]) -> object:
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))


def compile_text(
    library: ctypes.CDLL, prefix: str, name: str, text: str, headers: dict[str, str], options: list[str]
) -> tuple[bytes | None, str]:
    """The code, or None if the compiler fails, and its log. `prefix` is "nvrtc" or "hiprtc"."""
    program, log = ctypes.c_void_p(), ""

    def fetch(part: str) -> bytes:
        size = ctypes.c_size_t()
        call(library, f"{prefix}Get{part}Size", program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value + 1)
        if size.value:
            call(library, f"{prefix}Get{part}", program, buffer)
        return buffer.raw[: size.value]

    included = len(headers), _strings(headers.values()), _strings(headers)
    try:
        call(library, f"{prefix}CreateProgram", ctypes.byref(program), text.encode(), name.encode(), *included)
        status = library[f"{prefix}CompileProgram"](program, len(options), _strings(options))
        log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            return None, log or f"{prefix}CompileProgram gave error {status}"
        return fetch("CUBIN" if prefix == "nvrtc" else "Code"), log
    except StatusError as error:
        return None, f"{log}{error}"
    finally:
        if program:
            call(library, f"{prefix}DestroyProgram", ctypes.byref(program))


def _load_hiprtc(path: Path) -> ctypes.CDLL:
    # It asks for the compiler proper by soname, and no file in PyTorch's wheel has that name.
    for comgr in sorted(path.parent.glob("libamd_comgr.so*"))[:1]:
        ctypes.CDLL(str(comgr))
    return ctypes.CDLL(str(path))


def main() -> int:
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with os.fdopen(os.dup(1), "wb") as output:
        os.dup2(2, 1)  # whatever the library prints belongs in the log
        request = json.load(sys.stdin)
        code, log = compile_text(_load_hiprtc(Path(request.pop("library"))), "hiprtc", **request)
        sys.stderr.buffer.write(log.encode())
        output.write(code or b"")
    return code is None


if __name__ == "__main__":
    sys.exit(main())

"""Run as a script: reads a JSON request, and writes the code object to stdout and the log to stderr."""

import ctypes
import json
import os
import resource
import sys
from collections.abc import Collection
from typing import Any


def _strings(texts: Collection[str]) -> Any:
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))


def main() -> int:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    output = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever the library prints belongs in the log
    request = json.load(sys.stdin)
    api = ctypes.CDLL(request["library"])
    program = ctypes.c_void_p()
    headers, options = request["headers"], request["options"]

    def fetch(size_of: Any, get: Any) -> bytes:
        size = ctypes.c_size_t()
        size_of(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value + 1)
        get(program, buffer)
        return buffer.raw[: size.value]

    text, name = request["text"].encode(), request["name"].encode()
    status = api.hiprtcCreateProgram(
        ctypes.byref(program), text, name, len(headers), _strings(headers.values()), _strings(headers)
    ) or api.hiprtcCompileProgram(program, len(options), _strings(options))
    sys.stderr.buffer.write(fetch(api.hiprtcGetProgramLogSize, api.hiprtcGetProgramLog).rstrip(b"\0"))
    if status:
        print(f"hipRTC error {status}", file=sys.stderr)
        return 1
    with output:
        output.write(fetch(api.hiprtcGetCodeSize, api.hiprtcGetCode))
    return 0


if __name__ == "__main__":
    sys.exit(main())

"""Takes bisheng's command line, and builds the library with a host compiler instead.

It compiles only the launch stub, whose launch appends its arguments to `FAKE_LAUNCHES`.
"""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).parent
LAUNCH = re.compile(r"(\w+)<<<blocks, \w+, stream>>>\(")


def main(arguments):
    if log := os.environ.get("FAKE_COMMANDS"):
        with open(log, "a") as file:
            print(json.dumps(arguments), file=file)
    if "--fail" in arguments:
        sys.exit("kernel.cpp:1:1: error: told to fail")
    if "--version" in arguments:
        return print("fake bisheng")
    if unknown := [word for word in arguments if os.environ.get("FAKE_UNKNOWN", "\0") in word]:
        sys.exit(f"bisheng: error: unsupported option '{unknown[0]}'")
    if "--hang" in arguments:
        time.sleep(600)

    source = Path(next(word for word in arguments if word.endswith(".cpp"))).read_text()
    if "-xasc" in arguments:
        source = source.replace(f"__global__ {os.environ['FAKE_ENTRY']} void", "void")
    includes = [word for word in arguments if word.startswith("-I")] + [f"-I{HERE}"]
    output = Path(arguments[arguments.index("-o") + 1])
    command = ["g++", "-std=c++17", "-Wall", "-Werror", "-include", HERE / "recorder.h"]
    source = LAUNCH.sub("Recorder{blocks, stream}(", source)
    command += [*includes, "-fPIC", "-shared", "-xc++", "-", "-o", output]
    sys.exit(subprocess.run(command, input=source, text=True).returncode)


if __name__ == "__main__":
    main(sys.argv[1:])

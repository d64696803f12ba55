"""Takes bisheng's command line, and builds the library with a host compiler instead.

By default it compiles only the launch stub, whose launch appends its arguments to `FAKE_LAUNCHES`.
With `--simulate` first, the launch runs the kernel in PTO-ISA's CPU simulator.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).parent
LAUNCH = re.compile(r"(\w+)<<<blocks, \w+, stream>>>\(")
SIMULATOR_FLAGS = ["-std=c++23", "-O0", "-pthread", "-D__CPU_SIM", "-DPTO_CPU_SIM_ENABLE_BF16"]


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
    if "--simulate" in arguments:
        command, source = simulated(source, includes)
    else:
        command = ["g++", "-std=c++17", "-Wall", "-Werror", "-include", HERE / "recorder.h"]
        source = LAUNCH.sub("Recorder{blocks, stream}(", source)
    command += [*includes, "-fPIC", "-shared", "-xc++", "-", "-o", output]
    sys.exit(subprocess.run(command, input=source, text=True).returncode)


def simulated(source, includes):
    compiler = [*shlex.split(os.environ.get("PYPTO_TEST_GXX", "g++")), *SIMULATOR_FLAGS]
    # Reading the simulator's headers is most of a build, so it is done once.
    precompiled = Path(os.environ["PYPTO_CACHE_DIR"], "simulator.h.gch")
    if not precompiled.exists():
        header = ["-xc++-header", HERE / "simulator.h"]
        subprocess.run([*compiler, *includes, "-fPIC", *header, "-o", precompiled], check=True)
    # This compiler's libraries may be newer than those that Python has loaded.
    linking = ["-static-libgcc", "-static-libstdc++", "-Wl,--exclude-libs,ALL"]

    # One pass compiles both cores' code, so each thread picks its own at run time.
    source = source.replace("  pypto::run_cube(", "  if (sim::is_cube) pypto::run_cube(")
    source = source.replace("  pypto::run_vector(", "  if (!sim::is_cube) pypto::run_vector(")
    cores = ", ".join(str(f"run_{core}" in source).lower() for core in ("cube", "vector"))
    source = LAUNCH.sub(rf"sim::launch<{cores}>(blocks, \1)(", source)
    return [*compiler, *linking, "-include", precompiled.with_suffix("")], source


if __name__ == "__main__":
    main(sys.argv[1:])

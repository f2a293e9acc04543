"""Lists every entry point of cuda.h, in all its variants, as DRIVER_ENTRY(name, (parameters))."""

import re
import subprocess
import sys
from pathlib import Path

# From cudaProfiler.h, which not every toolkit has.
PROFILER = "CUresult cuProfilerStart(void); CUresult cuProfilerStop(void);"


def main() -> None:
    output, header, *compiler = sys.argv[1:]
    source = subprocess.check_output(
        [*compiler, "-E", "-P", "-D__CUDA_API_VERSION_INTERNAL", header], text=True
    )
    entries = dict(re.findall(r"CUresult\s+(cu\w+)\s*\(([^;{]*)\)\s*;", source + PROFILER))
    lines = (f"DRIVER_ENTRY({name}, ({' '.join(entries[name].split())}))\n" for name in entries)
    Path(output).write_text("".join(sorted(lines)))


if __name__ == "__main__":
    main()

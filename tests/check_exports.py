"""Fails unless the library exports exactly the listed symbols, and needs only glibc.

It exports every entry point of cuda.h, and the table must classify each.
"""

import re
import subprocess
import sys
from pathlib import Path

GLIBC_OR_SANITIZER = re.compile(r"(libc|libdl|libpthread|ld-linux-x86-64|lib(a|t|ub)san)\.so")

library, listing, table = sys.argv[1:]
symbols = subprocess.check_output(["nm", "-D", "--defined-only", library], text=True)
exported = {line.split()[-1] for line in symbols.splitlines()}
listed = set(Path(listing).read_text().split())
entry_points = {re.sub(r"_pt(sz|ds)$", "", name) for name in exported if name.startswith("cu")}
classified = set(re.sub(r"#.*", "", Path(table).read_text()).split())
dynamic = subprocess.check_output(["readelf", "-d", library], text=True)
needed = re.findall(r"\(NEEDED\).*\[(.*)\]", dynamic)

problems = [f"exports {name}, which is not listed" for name in sorted(exported - listed)]
problems += [f"does not export {name}" for name in sorted(listed - exported)]
problems += [f"{table} lacks {name}" for name in sorted(entry_points - classified)]
problems += [f"needs {name}" for name in needed if not GLIBC_OR_SANITIZER.match(name)]
sys.exit("\n".join(problems) or 0)

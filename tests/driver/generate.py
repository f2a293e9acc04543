"""Completes the simulated driver from the toolkit's headers.

Usage: generate.py INCLUDE_FOLDER FORWARDERS.c TABLES.c OLD.map SOURCE...

FORWARDERS.c gets the variants that only differ in name or default stream from one in a SOURCE.
TABLES.c gets a refusing body for every other entry point, and the tables of lookup.h.
OLD.map gets a version script that hides what came after CUDA 12.0, and cuGetProcAddress_v2.
"""

import re
import sys
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

# Their first variants take the same arguments as their second.
UNCHANGED_BY_V2 = {
    "cuCtxCreate",
    "cuCtxDestroy",
    "cuCtxPopCurrent",
    "cuCtxPushCurrent",
    "cuDeviceGetUuid",
    "cuDevicePrimaryCtxRelease",
    "cuDevicePrimaryCtxReset",
    "cuDevicePrimaryCtxSetFlags",
    "cuEventDestroy",
    "cuEventElapsedTime",
    "cuIpcOpenMemHandle",
    "cuMemHostRegister",
    "cuStreamDestroy",
}


class Variant(NamedTuple):
    name: str
    version: int
    suffix: str  # _ptds, _ptsz or nothing
    plain_symbol: str

    @property
    def symbol(self) -> str:
        return self.plain_symbol + self.suffix


def read_variants(typedefs: str) -> list[Variant]:
    """The nth version of a name is its symbol _vN. A per-thread one goes with the latest so far."""
    versions = defaultdict(set, cuFutureFeature={(2000, "")})
    for name, version, suffix in re.findall(r"\*\s*PFN_(cu\w+)_v(\d+)(_pt..)?\)", typedefs):
        versions[name].add((int(version), suffix))
    variants = []
    for name, found in sorted(versions.items()):
        number = 0
        for version, suffix in sorted(found):
            number += not suffix
            symbol = f"{name}_v{number}" if number > 1 else name
            variants.append(Variant(name, version, suffix, symbol))
    return variants


def forwarder(variant: Variant, target: str, parameters: str) -> str:
    arguments = ", ".join(re.findall(r"(\w+)\s*(?:,|$)", parameters))
    signature = f"CUresult {variant.symbol}({parameters})"
    return f"""
EXPORT {signature};
{signature} {{
    per_thread_call = {"true" if variant.suffix else "false"};
    CUresult result = {target}({arguments});
    per_thread_call = false;
    return result;
}}
"""


def error_rows(header: str) -> str:
    rows = []
    for name, status in re.findall(r"^\s*(CUDA_SUCCESS|CUDA_ERROR_\w+)\s*=\s*(\d+)", header, re.M):
        words = name.removeprefix("CUDA_ERROR_").replace("_", " ").lower()
        rows.append(f'    {{{status}, "{name}", "{words if int(status) else "no error"}"}},\n')
    return "".join(rows)


def main() -> None:
    include, forwarders_path, tables_path, old_path, *sources = map(Path, sys.argv[1:])
    text = "".join(source.read_text() for source in sources)
    written = dict(re.findall(r"^CUresult (cu[A-Z]\w+)\(([^)]*)\) \{", text, re.M))
    variants = read_variants((include / "cudaTypedefs.h").read_text())

    forwarders = '#include "tests/driver/core.h"\n'
    tables = '#include "tests/driver/lookup.h"\n#pragma GCC visibility push(default)\n'
    rows = ""
    for variant in variants:
        symbol, target = variant.symbol, variant.plain_symbol
        target += "_v2" if target in UNCHANGED_BY_V2 else ""
        tables += f"int {symbol}(void);\n"
        if target not in written:
            tables += f"int {symbol}(void) {{ return refuse_unsimulated(__func__); }}\n"
        elif symbol != target:
            forwarders += forwarder(variant, target, written[target])
        is_per_thread = int(bool(variant.suffix))
        rows += f'    {{"{variant.name}", {variant.version}, {is_per_thread}, {symbol}}},\n'

    newer = ["cuGetProcAddress_v2", *(v.symbol for v in variants if v.version > 12000)]
    old_path.write_text(f"{{ local: {'; '.join(newer)}; }};\n")
    forwarders_path.write_text(forwarders)
    tables_path.write_text(f"""{tables}#pragma GCC visibility pop
const struct variant variants[] = {{
{rows}}};
const size_t variant_count = sizeof variants / sizeof *variants;
const struct error_name error_names[] = {{
{error_rows((include / "cuda.h").read_text())}}};
const size_t error_name_count = sizeof error_names / sizeof *error_names;
""")


if __name__ == "__main__":
    main()

"""Makes the wrappers, the hooks' declarations and the export list from entry_points.txt."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path

HANDLES = {
    *("CUcontext", "CUmodule", "CUfunction", "CUlibrary", "CUkernel", "CUstream", "CUevent"),
    *("CUgraph", "CUgraphNode", "CUgraphExec", "CUmemoryPool"),
}

# Structs that hold handles or addresses. translate_structs.c has a to_driver_ function for each.
STRUCTS = {
    "CUlaunchConfig",
    "CUgraphNodeParams",
    "CUDA_KERNEL_NODE_PARAMS",
    "CUDA_KERNEL_NODE_PARAMS_v1",
    "CUDA_BATCH_MEM_OP_NODE_PARAMS",
    "CUDA_GRAPH_INSTANTIATE_PARAMS",
    "CUDA_MEMSET_NODE_PARAMS",
    "CUDA_MEMCPY2D",
    "CUDA_MEMCPY3D",
    "CUDA_MEMCPY3D_PEER",
}
# Those of them that the driver also fills in with handles have a to_program_ function too.
RETURNED_STRUCTS = {
    "CUgraphNodeParams",
    "CUDA_KERNEL_NODE_PARAMS",
    "CUDA_KERNEL_NODE_PARAMS_v1",
    "CUDA_BATCH_MEM_OP_NODE_PARAMS",
}
# These hold addresses and no handles, so arrays of them are searched word by word.
OPERATIONS = {"CUDA_MEMCPY3D_BATCH_OP", "CUDA_FABRIC_COPY_BATCH_OP"}
# These are filled in by calls that fail, too.
ERROR_STRUCTS = {"CUDA_GRAPH_INSTANTIATE_PARAMS", "CUgraphExecUpdateResultInfo"}
# What the library stands in for, beside the driver's entry points.
FROM_LIBC = [
    *("dlsym", "pthread_cancel", "sigaction", "signal", "sigset", "syscall"),
    *("sysv_signal", "__sysv_signal"),
    *("bind", "connect", "sendto", "sendmsg", "unlink", "unlinkat", "remove"),
    *("clock_nanosleep", "nanosleep", "sleep", "thrd_sleep", "usleep"),
    *("epoll_pwait", "epoll_wait", "poll", "__poll_chk", "ppoll", "__ppoll_chk"),
    *("pause", "sigsuspend", "sigtimedwait", "sigwaitinfo"),
    *("pselect", "select", "sem_clockwait", "sem_timedwait"),
]
ENDS_SOMETHING = re.compile("Free(?!Node)|Destroy|Release|Unload|Unmap|Unregister|Close|EndCapture")
# These change nothing that a deferred graph refers to, or else their hooks see to that.
SPARES_GRAPHS = re.compile(
    "cu(Launch|GraphLaunch|Memcpy|Memset|Event|Occupancy|TensorMap|Thread|PointerGet"
    "|Stream(Create|Get|Is|Query|Synchronize|Wait|Write)|Ctx(Get|Pop|Push|SetCurrent|Synchronize)"
    "|(Device|DevicePrimaryCtx|Func|Kernel|Library|Module|MemHost)Get|MemGetAddressRange"
    "|(Func|Kernel)SetAttribute|FuncSetCacheConfig|(Library|Module)Load|MemAlloc|MemHostAlloc)"
)
FOR_HOST = re.compile("AllocHost|HostAlloc|HostRegister|Managed")
PER_THREAD = re.compile(r"_pt(sz|ds)$")


@dataclass
class Parameter:
    name: str
    base: str
    stars: int
    const: bool


@dataclass
class Entry:
    name: str
    declaration: str
    parameters: list[Parameter]
    classes: list[str]
    note: str  # whose note it goes on to
    noted: list[str] | None  # the parameters that this takes, if there is one

    @property
    def plain_name(self) -> str:
        return PER_THREAD.sub("", self.name)

    @property
    def arguments(self) -> str:
        return ", ".join(parameter.name for parameter in self.parameters)

    @property
    def may_be_repeated(self) -> bool:
        """A call that ends something may have done so before it failed."""
        is_passive = self.is_("ungated") or self.is_("poll")
        return not is_passive and not ENDS_SOMETHING.search(self.name)

    def is_(self, word: str) -> bool:
        return any(word in heading.split() for heading in self.classes)

    def blockers(self, verb: str) -> list[str]:
        return [f"BLOCKER_{c.split()[1]}" for c in self.classes if c.startswith(verb + " ")]

    def has(self, name: str) -> bool:
        return any(parameter.name == name for parameter in self.parameters)

    @property
    def node_count(self) -> Parameter | None:
        """The length of its arrays of graph nodes; a pointer if the driver fills them."""
        counts = (p for p in self.parameters if p.base == "size_t" and p.name.startswith("num"))
        return next(counts, None)

    def is_node_array(self, parameter: Parameter) -> bool:
        is_new_node = parameter.name == "phGraphNode"
        is_pointer = (parameter.base, parameter.stars) == ("CUgraphNode", 1)
        return is_pointer and not is_new_node and self.node_count is not None


def read_table(path: str) -> dict[str, list[str]]:
    table: dict[str, list[str]] = {}
    heading = ""
    for line in Path(path).read_text().splitlines():
        if line.startswith("["):
            heading = line.strip("[]")
        elif not line.startswith("#"):
            for name in line.split():
                table.setdefault(name, []).append(heading)
    return table


def read_parameter(text: str) -> Parameter:
    words = [word for word in re.findall(r"\w+", text) if word != "const"]
    return Parameter(words[-1], " ".join(words[:-1]), text.count("*"), "const " in text)


def read_parameters(declaration: str) -> list[Parameter]:
    texts = [] if declaration in ("", "void") else declaration.split(",")
    return [read_parameter(text) for text in texts]


def read_notes(path: str) -> dict[str, list[str]]:
    found = re.findall(r"^void note_(\w+)\(([^)]*)\);", Path(path).read_text(), re.MULTILINE)
    return {name: [p.name for p in read_parameters(texts)] for name, texts in found}


def read_entries(
    path: str, table: dict[str, list[str]], notes: dict[str, list[str]]
) -> list[Entry]:
    entries = []
    for name, declaration in re.findall(r"DRIVER_ENTRY\((\w+), \((.*)\)\)", Path(path).read_text()):
        plain_name = PER_THREAD.sub("", name)
        classes = table.get(plain_name, ["uses NEWER_CALL"])
        parameters = read_parameters(declaration)
        note = plain_name if plain_name in notes else re.sub(r"_v\d+$", "", plain_name)
        entries.append(Entry(name, declaration, parameters, classes, note, notes.get(note)))
    return entries


def byte_count(entry: Entry) -> str | None:
    """How far a plain copy or memset reaches from each of its addresses."""
    if entry.has("ByteCount"):
        return "ByteCount"
    if entry.plain_name == "cuMemcpyWithAttributesAsync":
        return "size"
    unit = re.match(r"cuMemsetD(8|16|32)", entry.name)
    return f"N * {int(unit[1]) // 8}" if unit else None


def stream_of(entry: Entry) -> str:
    default = "CU_STREAM_LEGACY" if entry.name == entry.plain_name else "CU_STREAM_PER_THREAD"
    return f"hStream ? hStream : {default}" if entry.has("hStream") else default


def search_array(p: Parameter, count: str) -> str:
    return f"{p.name} = to_driver_addresses(&scratch, {p.name}, {count} * sizeof *{p.name});"


def translate_to_driver(entry: Entry) -> list[str]:
    lines = []
    stream = stream_of(entry)
    if entry.has("srcHost") and entry.has("dstDevice"):
        lines.append(
            f"srcHost = to_driver_upload(&scratch, dstDevice, srcHost, ByteCount, {stream});"
        )
    if entry.has("src") and entry.has("ByteCount"):
        upload = f"to_driver_upload(&scratch, dst, (void *)src, ByteCount, {stream})"
        lines.append(f"src = (uintptr_t){upload};")
    count = entry.node_count
    for p in reversed(entry.parameters):  # a node is looked up by the program's handle of its graph
        if p.name == "hNode" and entry.has("hGraphExec"):
            lines.append("hNode = to_driver_exec_node(hGraphExec, hNode);")
        elif count and entry.is_node_array(p) and count.stars:
            lines.append(
                f"size_t {p.name}_capacity = {p.name} && {count.name} ? *{count.name} : 0;"
            )
        elif count and entry.is_node_array(p):
            lines.append(f"{p.name} = to_driver_nodes(&scratch, {p.name}, {count.name});")
        elif p.name == "f" and entry.has("kernelParams"):
            extra = "&extra" if entry.has("extra") else "NULL"
            lines.append(f"f = to_driver_launch(&scratch, f, &kernelParams, {extra});")
        elif p.base in HANDLES and p.stars == 0:
            lines.append(f"{p.name} = to_driver({p.name});")
        elif p.base == "CUmemGenericAllocationHandle" and p.stars == 0:
            lines.append(f"{p.name} = to_driver_memory({p.name});")
        elif p.base == "CUdeviceptr" and p.stars == 0:
            lines.append(f"{p.name} = to_driver_address({p.name});")
        elif p.base == "CUdeviceptr" and p.stars == 1 and entry.has("sizes") and entry.has("count"):
            lines.append(search_array(p, "count"))
        elif p.base in OPERATIONS:
            lines.append(search_array(p, "numOps" if entry.has("numOps") else "1"))
        elif p.base in STRUCTS and p.stars == 1 and "GetParams" not in entry.name:
            macro = "TO_DRIVER_COPY" if p.const else "TO_DRIVER_IN_PLACE"
            lines.append(f"{macro}(&scratch, {p.base}, {p.name});")
    return lines


def is_error_report(parameter: Parameter) -> bool:
    return "ErrorNode" in parameter.name or parameter.base in ERROR_STRUCTS


def to_program_of(entry: Entry, p: Parameter) -> list[str]:
    count = entry.node_count
    if count and entry.is_node_array(p):
        filled = f"MIN({p.name}_capacity, *{count.name})"
        return [f"to_program_nodes({p.name}, {filled});"] if count.stars else []
    if p.base in HANDLES and p.stars == 1 and not p.const:
        return [f"if ({p.name}) *{p.name} = to_program(*{p.name});"]
    if p.base in ERROR_STRUCTS:
        return [f"if ({p.name}) to_program_{p.base}({p.name});"]
    if p.base in RETURNED_STRUCTS and "GetParams" in entry.name:
        return [f"to_program_{p.base}({p.name});"]
    if p.base == "CUgraphNodeParams" and "AddNode" in entry.name:
        return [f"to_program_bodies({p.name});"]
    return []


def translate_to_program(entry: Entry, error_reports: bool) -> list[str]:
    parameters = entry.parameters[1:] if entry.is_("logged") else entry.parameters
    chosen = [p for p in parameters if is_error_report(p) == error_reports]
    return (
        [] if entry.is_("tracked") else [line for p in chosen for line in to_program_of(entry, p)]
    )


def note_blockers(entry: Entry) -> list[str]:
    lines = [f'blocker_note({kind}, "{entry.plain_name}");' for kind in entry.blockers("uses")]
    for kind in entry.blockers("creates"):
        key = next((p for p in entry.parameters if p.name == "stateOut"), entry.parameters[0])
        value = f"*{key.name}" if key.stars else key.name
        lines.append(f'blocker_add({kind}, (uint64_t){value}, "{entry.plain_name}");')
    for kind in entry.blockers("destroys"):
        lines.append(f"blocker_remove({kind}, (uint64_t){entry.parameters[0].name});")
    return lines


def call_hook(entry: Entry) -> list[str]:
    # One hook serves both variants: they differ only in what stream 0 means.
    streams = [p.name for p in entry.parameters if p.base == "CUstream" and p.stars == 0]
    arguments = [
        f"{p.name} ? {p.name} : CU_STREAM_PER_THREAD"
        if p.name in streams and entry.name != entry.plain_name
        else p.name
        for p in entry.parameters
    ]
    call = f"hook_{entry.plain_name}({', '.join(arguments)})"
    return ["CUresult status;", f"KEEPING_ERRNO(status = {call});"]


def call_driver(entry: Entry) -> list[str]:
    lines = translate_to_driver(entry)
    call = f"driver.{entry.name}({entry.arguments})"
    for p in entry.parameters:
        if (p.base, p.stars) == ("CUgraphExec", 0):
            lines.insert(0, f"CUresult unbuilt = deferred_build({p.name});")
            call = f"unbuilt ? unbuilt : {call}"
    reach = byte_count(entry)
    for p in entry.parameters:
        if reach and p.base == "CUdeviceptr" and p.stars == 0:
            call = f"allocation_overrun({p.name}, {reach}) ? CUDA_ERROR_INVALID_VALUE : {call}"
    if re.fullmatch(r"cuMemcpy(Async|DtoD_v2|DtoDAsync_v2)?", entry.plain_name):
        ends = ", ".join(p.name for p in entry.parameters[:3])
        stream = f"&(CUstream){{{stream_of(entry)}}}" if entry.has("hStream") else "NULL"
        lines.append("CUresult copied;")
        call = f"peer_copy({ends}, {stream}, &copied) ? copied : {call}"
    if not any("&scratch" in line for line in lines):
        return [*lines, f"CUresult status = {call};"]
    return [
        "struct scratch scratch;",
        "scratch_start(&scratch);",
        *lines,
        f"CUresult status = scratch.exhausted ? CUDA_ERROR_OUT_OF_MEMORY : {call};",
        "scratch_end(&scratch);",
    ]


def enter(entry: Entry) -> str:
    if entry.is_("contextless"):
        callee = "hook_" if entry.is_("tracked") else "driver."
        answer = f"(answered = {callee}{entry.name}({entry.arguments}), true)"
    elif entry.is_("poll"):
        answer = f"answer_{entry.plain_name}({entry.arguments})"
    else:
        return f"{'ENTER_UNGATED' if entry.is_('ungated') else 'ENTER'}({entry.name});"
    return f"ENTER_TO_POLL({entry.name}, {answer});"


def repeat(entry: Entry) -> list[str]:
    """It waits outside the gate, so its arguments must be translated anew."""
    is_for_gpu = "false" if FOR_HOST.search(entry.name) else "true"
    restored = [f"    {p.name} = given_{p.name};" for p in entry.parameters]
    return [f"if (IS_WORTH_REPEATING(status, {is_for_gpu})) {{", *restored, "    goto again;", "}"]


def wrapper(entry: Entry) -> str:
    gated, tracked = not entry.is_("ungated"), entry.is_("tracked")
    kept = [p.name for p in entry.parameters] if entry.may_be_repeated else entry.noted or []
    lines = [f"__auto_type given_{name} = {name};" for name in kept]
    lines += ["again:;", enter(entry)] if entry.may_be_repeated else [enter(entry)]
    if gated and not entry.is_("hot"):
        is_sparing = "true" if SPARES_GRAPHS.match(entry.name) else "false"
        lines.append(f"deferred_finish_unless({is_sparing});")
    lines += call_hook(entry) if tracked else call_driver(entry)
    lines += translate_to_program(entry, error_reports=True)
    on_success = translate_to_program(entry, error_reports=False) + note_blockers(entry)
    if entry.noted is not None:
        arguments = ", ".join(f"given_{name}" for name in entry.noted)
        on_success.append(f"KEEPING_ERRNO(note_{entry.note}({arguments}));")
    if on_success:
        lines += ["if (status == CUDA_SUCCESS) {", *("    " + line for line in on_success), "}"]
    if gated:
        lines.append("gate_leave();")
    if entry.may_be_repeated:
        lines += repeat(entry)
    body = "".join(f"    {line}\n" for line in [*lines, "return status;"])
    attributes = "EXPORT HOT" if entry.is_("hot") else "EXPORT"
    return f"{attributes} CUresult {entry.name}({entry.declaration}) {{\n{body}}}\n"


def main() -> None:
    table_path, notes_path, entries_path, wrappers_path, hooks_path, exports_path = sys.argv[1:]
    entries = read_entries(entries_path, read_table(table_path), read_notes(notes_path))

    # Declared here too, because cuda.h lacks the profiler's.
    wrappers = ['#include "shim/intercept/wrapper_support.h"\n']
    wrappers += [f"CUresult {entry.name}({entry.declaration});" for entry in entries]
    wrappers += [wrapper(entry) for entry in entries]
    wrappers += ["const struct wrapper wrappers[] = {"]
    wrappers += [f"    WRAPPER({entry.name})," for entry in entries]
    wrappers += ["};", f"const size_t wrapper_count = {len(entries)};\n"]
    Path(wrappers_path).write_text("\n".join(wrappers))

    hooks = ["#pragma once", '#include "common/gpu/driver.h"']
    hooks += [
        f"CUresult hook_{entry.name}({entry.declaration});"
        for entry in entries
        if entry.is_("tracked") and entry.name == entry.plain_name
    ]
    Path(hooks_path).write_text("\n".join(hooks) + "\n")

    exported = [*FROM_LIBC, "gpusnap_*", *(entry.name for entry in entries)]
    names = "".join(f"    {name};\n" for name in exported)
    Path(exports_path).write_text(f"{{\n  global:\n{names}  local: *;\n}};\n")


if __name__ == "__main__":
    main()

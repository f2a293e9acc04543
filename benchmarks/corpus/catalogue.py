"""The programs in tests/gpu/programs, and how each is started."""

import sys
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.processes import ROOT, Command

SOURCES = ROOT / "tests/gpu/programs"
CACHES = [
    "CUDA_CACHE_PATH",
    "CUPY_CACHE_DIR",
    "JAX_COMPILATION_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
]

# Kernels that are chosen by timing them would differ from run to run.
INDUCTOR = {"TORCHINDUCTOR_DETERMINISTIC": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
JAX = {
    "XLA_FLAGS": "--xla_gpu_autotune_level=0",
    "JAX_PLATFORMS": "cuda",
    "XLA_PYTHON_CLIENT_MEM_FRACTION": "",  # JAX refuses it beside the newer name
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
}
SMALL_JAX = JAX | {"XLA_CLIENT_MEM_FRACTION": "0.01"}  # so that all fit at once


@dataclass(frozen=True)
class Entry:
    source: str
    settings: dict[str, str] = field(default_factory=dict)
    arguments: tuple[str, ...] = ()

    def command(self, build: Path) -> Command:
        if self.source.endswith(".cu"):
            return [build / "tests/gpu" / Path(self.source).stem, *self.arguments]
        return [sys.executable, SOURCES / self.source, *self.arguments]

    def environment(self, caches: Path) -> dict[str, str]:
        folders = {name: str(caches / name.lower()) for name in CACHES}
        return {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", **folders, **self.settings}


def allocator(name: str, **settings: str) -> Entry:
    return Entry("with_allocator.py", settings, (name,))


OTHER_LIBRARIES = [
    "cufile",
    "cusparse",
    "cusparselt",
    "egl_interop",
    "npp",
    "nvdec",
    "nvjitlink",
    "nvjpeg",
    "nvml",
    "nvshmem",
    "optix",
    "profiler",
    "xgboost",
]

# Those that take longest come first.
PROGRAMS = {
    "compile": Entry("with_compile.py", INDUCTOR),
    "compile_graphs": Entry("with_compile_graphs.py", INDUCTOR),
    "transformers": Entry("with_transformers.py"),
    "nccl": Entry("with_nccl.py", {"NCCL_DEBUG": "WARN"}),
    "shared_tensors": Entry("with_shared_tensors.py"),
    "jax_training": Entry("with_jax_training.py", SMALL_JAX),
    "jax_scan": Entry("with_jax_scan.py", SMALL_JAX),
    "jax_async": Entry(
        "with_jax_training.py", SMALL_JAX | {"XLA_PYTHON_CLIENT_ALLOCATOR": "cuda_async"}
    ),
    "dataloader": Entry("with_dataloader.py"),
    "amp": Entry("with_amp.py"),
    "autograd": Entry("with_autograd.py"),
    "graph_training": Entry("with_graph_training.py"),
    "triton": Entry("with_triton.py"),
    "triton_tma": Entry("with_triton_tma.py"),
    "numba": Entry("with_numba.py"),
    "graph_inference": Entry("with_graph_inference.py"),
    "graph_pool": Entry("with_graph_pool.py"),
    "cudnn": Entry("with_cudnn.py"),
    "cusolver": Entry("with_cusolver.py"),
    "cufft": Entry("with_cufft.py"),
    "cublas": Entry("with_cublas.py"),
    "allocator_native": allocator("native"),
    "allocator_expandable": allocator(
        "expandable", PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True"
    ),
    "allocator_async": allocator("async", PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync"),
    "allocator_uncached": allocator("uncached", PYTORCH_NO_CUDA_MEMORY_CACHING="1"),
    "cupy": Entry("with_cupy.py"),
    "cupy_async_pool": Entry("with_cupy_async_pool.py"),
    "cupy_graph": Entry("with_cupy_graph.py"),
    "cupy_managed": Entry("with_cupy_managed.py"),
    "curand": Entry("with_curand.py"),
    **{name: Entry(f"with_{name}.py") for name in OTHER_LIBRARIES},
    **{source.stem: Entry(source.name) for source in sorted(SOURCES.glob("*.cu"))},
}

# These exist only in a tree that was configured with -Dold_toolkit.
ON_CUDA_12 = [f"{name}_cuda12" for name in ["built_graph", "host_functions", "pitched_memory"]]
PROGRAMS |= {name: Entry(f"{name}.cu") for name in ON_CUDA_12}


def is_built(name: str, build: Path) -> bool:
    return name not in ON_CUDA_12 or (build / "tests/gpu" / name).exists()

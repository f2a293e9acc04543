"""How many times a test suspends and resumes. The benchmarks ask for more."""

import os

CYCLES = int(os.environ.get("GPUSNAP_TEST_CYCLES") or 6)

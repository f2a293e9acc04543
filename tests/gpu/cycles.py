"""How many times a test suspends and resumes."""

import os

CYCLES = int(os.environ.get("GPUSNAP_TEST_CYCLES") or 6)

"""Stands in for a training script. It counts its steps on the GPU."""

import os
import time

import holder

holder.start(1 << 20)
while True:
    os.write(1, b"step %d\n" % holder.count())
    time.sleep(0.02)

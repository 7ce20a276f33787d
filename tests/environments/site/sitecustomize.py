"""For each process of a test job. Collecting garbage is 40% of importing Keras and exiting."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)

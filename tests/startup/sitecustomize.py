"""The tests start a thousand processes, which would spend a quarter of their time on garbage."""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)

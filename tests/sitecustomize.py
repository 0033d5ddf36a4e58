"""Python runs this as it starts, in each process that a test launches.

Otherwise such a process spends much of its short life searching torch's modules for garbage.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)

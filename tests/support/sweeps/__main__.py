import os
import sys

from support.devices import ON_CPU

if __name__ == "__main__":
    # The workers are forked, which neither a pool of threads nor a GPU survives. The libraries read these at import.
    os.environ.update(ON_CPU, OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    from support.sweeps.command import main

    sys.exit(main(sys.argv[1:]))

"""One benchmark to a module, and their helpers. `tools/benchmark.py` runs them all.

To run one with options of its own, from the top of the checkout:

    python -m tools.benchmarks.kv --help

Each measures the checkout's torch_ipcrc, which that command puts first on the path.
"""

import os

# Otherwise `import torch` would put an installed package into the processes of the baselines too.
os.environ["TORCH_IPCRC_ENABLE"] = "0"

"""What the ranks of `forked.py` start with."""

import gc
import importlib
import os

os.environ["DS_ACCELERATOR"] = "cpu"
for name in ("deepspeed", "pytest", "support.ranks", "transformers.models.qwen3_vl.modeling_qwen3_vl"):
    importlib.import_module(name)
gc.freeze()  # as in conftest.py

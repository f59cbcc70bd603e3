import os

# Keeps `load` in float32 on a processor that has bfloat16, in child processes too, since tests compare to 1e-5.
os.environ["ATEN_CPU_CAPABILITY"] = "avx2"

import pytest
import torch
from hub import running

torch.set_num_threads(1)  # Tiny models only lose time to more.


@pytest.fixture
def hub(tmp_path_factory):
    with running(tmp_path_factory.mktemp("hub")) as server:
        yield server

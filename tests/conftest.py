import pytest
import torch
from hub import running

torch.set_num_threads(1)  # Tiny models only lose time to more.


@pytest.fixture
def hub(tmp_path_factory):
    with running(tmp_path_factory.mktemp("hub")) as server:
        yield server

"""Shutdown of the processes that `torchrun` starts."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import atexit, pathlib, sys
from torch import distributed
from ctreg.distributed import barrier, get_rank

atexit.register(lambda: pathlib.Path(sys.argv[1], str(get_rank())).write_text(str(distributed.is_initialized())))
barrier()
"""


@pytest.mark.slow
def test_process_group_is_destroyed_before_interpreter_shutdown(tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local_addr=127.0.0.1"]
    command = [*launcher, "--nproc_per_node=2", "--no-python", sys.executable, "-c", SCRIPT, tmp_path]
    subprocess.run(command, check=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, timeout=300)
    assert [(tmp_path / rank).read_text() for rank in "01"] == ["False", "False"]

import subprocess
import sys

import pytest

from tests.support import ROOT

# In a process of its own, where no other thread comes or goes.
COUNT_THREADS = """
import os, time, torch
from guard.engine.threads import release_cores

def threads():
    return len(os.listdir("/proc/self/task"))

def work():
    assert torch.ones(1_000_000).sum() == 1_000_000
    return threads()

torch.set_num_threads(3)
busy = work()
release_cores()
while threads() > busy - 2:
    time.sleep(0.01)
assert work() == busy
"""


@pytest.mark.skipif(sys.platform != "linux", reason="torch uses GNU OpenMP on Linux only")
def test_released_workers_end_and_return_when_needed():
    subprocess.run([sys.executable, "-c", COUNT_THREADS], cwd=ROOT, check=True, timeout=120)

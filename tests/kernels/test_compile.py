import os
import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.parametrize("capability", ["80", "90"])
def test_kernels_compile_and_new_shapes_need_no_new_variant(capability):
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "tests.kernels.compile_for_gpu", capability]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    built = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    # The head has one variant for few tokens and one for many, which may come layer by layer.
    assert built.stdout.splitlines() == [
        "project_kernel 3",
        "pool_kernel 2",
        "scan_kernel 1",
        "score_kernel 1",
    ]

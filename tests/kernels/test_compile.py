import json
import os
import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.parametrize("capability", ["80", "89", "90"])
def test_kernels_compile_without_spills_and_new_shapes_need_no_new_variant(capability):
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "tests.kernels.compile_for_gpu", capability]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    built = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    report = json.loads(built.stdout)
    for name, variants in report.items():
        for used in variants:
            assert used["stack"] == used["local"] == 0 and used["shared"] < 99_000, (name, used)
    # Each of two heads has a variant for few tokens and one for many, which may come by layer.
    assert {name: len(variants) for name, variants in report.items()} == {
        "project_kernel": 6,
        "step_kernel": 4,
        "pool_kernel": 4,
        "scan_kernel": 1,
        "score_kernel": 1,
    }

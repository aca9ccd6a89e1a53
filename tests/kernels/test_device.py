import pytest
import torch

from guard.kernels import device


def test_without_a_c_compiler_the_reference_runs_and_guard_says_so_once(
    monkeypatch, caplog, request
):
    pytest.importorskip("triton")
    request.addfinalizer(device._can_launch.cache_clear)
    monkeypatch.setattr(device, "on_cpu", True)
    device._can_launch.cache_clear()
    assert device.uses_triton(torch.zeros(1))
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    device._can_launch.cache_clear()
    assert not any(device.uses_triton(torch.zeros(1)) for _ in range(3))
    assert caplog.text.count("C compiler") == 1

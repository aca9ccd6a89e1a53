"""Starts a real vLLM server on loopback, on the CPU."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

from tests.support import MODEL, ROOT, free_port

ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "PYTHONPATH": str(ROOT),
}
OPTIONS = [
    *("--host", "127.0.0.1", "--dtype", "float32", "--enforce-eager", "--block-size", "32"),
    *("--max-model-len", "256", "--max-num-seqs", "4", "--max-num-batched-tokens", "64"),
    # Nine blocks, so that a few requests at once are preempted.
    *("--kv-cache-memory-bytes", "268435456", "--num-gpu-blocks-override", "9"),
    *("--kernel-config", '{"enable_jit_warmup":false}'),
    *("--compilation-config", '{"custom_ops":["none"]}'),
    *("--worker-cls", "tests.integrations.vllm.cpu.Worker", "--enable-prompt-tokens-details"),
]


@contextmanager
def started(log, *options, program=("guard", "vllm"), model=MODEL):
    """Yields the process and its port."""
    port = free_port()
    command = [
        sys.executable,
        "-m",
        *program,
        str(model),
        "--port",
        str(port),
        *OPTIONS,
        *map(str, options),
    ]
    with log.open("w") as output:
        process = subprocess.Popen(
            command,
            env=os.environ | ENVIRONMENT,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        yield process, port
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

"""Runs both GPU commands at toy sizes, as on a machine with no network, weights or extras."""

import json
import os
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

EXTRAS = ("bitsandbytes", "datasets", "fastapi", "langchain", "vllm")


def no_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        print(f"The rehearsal tried to reach the network: {event}", file=sys.stderr)
        os._exit(1)


def main():
    assert not any(map(find_spec, EXTRAS)), "Run this through `make rehearse`."
    sys.addaudithook(no_network)
    with tempfile.TemporaryDirectory() as folder:
        caches = {"HF_HOME": folder, "HF_HUB_CACHE": folder, "GUARD_CACHE_DIR": folder}
        os.environ |= caches | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
        import typer

        from benchmarks import gpu, sweep

        output = Path(folder, "results.json")
        try:
            gpu.main(toy=True, output=output, seconds=3600)
        except typer.Exit as end:
            assert end.exit_code == 0
        saved = json.loads(output.read_bytes())
        assert len(saved["checks"]["results"]) == 10 and len(saved["first rows"]["results"]) == 6
        sweep.main(toy=True, seconds=3600)


if __name__ == "__main__":
    main()

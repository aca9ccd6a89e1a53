import os

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from guard import Guard
from guard.engine.model import load_model, load_tokenizer
from tests.support import MODEL

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GUARD_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("GUARD_DATA_DIR", raising=False)
        patch.delenv("GUARD_CACHE_GB", raising=False)
        yield


@pytest.fixture(scope="session")
def tokenizer():
    return load_tokenizer(MODEL)


@pytest.fixture(scope="session")
def model():
    return load_model(MODEL, device="cpu", dtype="float32")


@pytest.fixture(scope="session")
def guard(model, tokenizer):
    guard = Guard(model, tokenizer)
    guard.check("Hi")  # Reads the template's opening, so that tests can count passes.
    return guard


@pytest.fixture
def cli(guard, monkeypatch, capsys):
    """Runs `guard ...` in this process on the loaded model; returns (status, stdout, stderr)."""
    from guard.cli import main
    from guard.cli.options import ModelOptions
    from guard.console import log

    real = ModelOptions.load
    monkeypatch.setattr(
        ModelOptions,
        "load",
        lambda self, *a: guard.model if self.model == MODEL else real(self, *a),
    )

    def run(command, *arguments, model=MODEL):
        monkeypatch.setattr(
            "sys.argv", ["guard", command, "--model", str(model), *map(str, arguments)]
        )
        monkeypatch.setattr(log, "handlers", [])
        monkeypatch.setattr(log, "propagate", True)
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def tiny(tmp_path_factory, tokenizer):
    """The folder of a small random model, with heads for it in `heads/`."""
    from tests.support import fit_tiny, tiny_model

    folder = tmp_path_factory.mktemp("tiny")
    model = tiny_model("llama")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    fit_tiny(model, tokenizer).save(folder / "heads")
    return folder


@pytest.fixture(scope="session")
def toy():
    """A guard with a very small random model and random heads, for tests of many cases."""
    from benchmarks import models

    torch.manual_seed(0)
    model = models.random_llama(models.TOY | {"max_position_embeddings": 256}, torch.float32)
    return models.random_guard(model.cpu(), models.letters_tokenizer())

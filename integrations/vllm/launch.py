"""Starts `vllm serve` with the guard's parts in place."""

import multiprocessing
from argparse import Namespace
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from guard.console import log
from guard.decision.policy import Policy
from guard.defaults import SIDES
from guard.engine.model import load_model, load_tokenizer, unwrap
from guard.errors import InputError
from guard.integrations.vllm.settings import VLLM_VERSION, Settings
from guard.lookup import Search, find_by_name, find_or_make, heads_folder
from guard.scoring.heads import read_card
from guard.text.chat import Chat

_PACKAGE = "guard.integrations.vllm"
_REFUSED_OPTIONS = (
    "enable_prompt_embeds",
    "grpc",
    "headless",
    "kv_sharing_fast_prefill",
    "scheduler_cls",
    "skip_tokenizer_init",
    "trust_request_chat_template",
)


def launch(
    model: str,
    arguments: list[str],
    heads: Path | None,
    fpr: float,
    policy: Policy,
    record: Path | None,
) -> None:
    try:
        installed = version("vllm")
    except PackageNotFoundError:
        installed = "none"
    if installed.partition("+")[0] != VLLM_VERSION:
        raise InputError(
            f"This command needs vllm=={VLLM_VERSION}; the version here is {installed}."
        )

    from vllm import envs
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser, serve = FlexibleArgumentParser(prog="guard vllm"), ServeSubcommand()
    serve.subparser_init(parser.add_subparsers(dest="subparser"))
    args = parser.parse_args(["serve", model, *arguments])
    _refuse_unsupported(args, envs)

    folder = heads_folder(heads) if heads else _default_heads(model, args)
    worker = "vllm.v1.worker.gpu_worker.Worker" if args.worker_cls == "auto" else args.worker_cls
    settings = Settings(
        heads=str(folder.resolve()),
        layers=read_card(folder).layers,
        fpr=fpr,
        policy=policy,
        record=str(record.resolve()) if record else None,
        worker=worker,
    )
    judge = settings.enforcer().judge
    for side in SIDES:
        judge.threshold(side)
    if args.model_impl == "auto" and not _reports_its_layers(model, args):
        log.warning(
            "vLLM's own code for this model hides its layers. Using its transformers back end."
        )
        args.model_impl = "transformers"
    args.additional_config = {**args.additional_config, "guard": settings.model_dump_json()}
    args.worker_cls = f"{_PACKAGE}.worker.GuardWorker"
    args.scheduler_cls = f"{_PACKAGE}.scheduler.GuardScheduler"
    args.middleware = [f"{_PACKAGE}.middleware.GuardedRoutes", *args.middleware]
    args.enable_prompt_token_ids = True  # For the middleware, which refuses a client's own.
    serve.validate(args)
    serve.cmd(args)


def _default_heads(model: str, args: Namespace) -> Path:
    options = args.default_chat_template_kwargs or {}
    if not args.chat_template and (shipped := find_by_name(model, options)):
        return shipped
    from vllm.renderers.chat_utils.chat_template import load_chat_template

    template = load_chat_template(args.chat_template)
    # In a process of its own, which gives the device's memory back when it ends.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(
            _find_or_fit, model, args.tokenizer or model, template, options
        ).result()


def _find_or_fit(model: str, name: str, template: str | None, options: dict[str, Any]) -> Path:
    tokenizer = load_tokenizer(name)
    tokenizer.chat_template = template or tokenizer.chat_template
    loaded = load_model(model, device="auto" if torch.cuda.device_count() > 1 else None)
    return find_or_make(Search(unwrap(loaded), Chat(tokenizer, options)), "auto")


def _reports_its_layers(model: str, args: Namespace) -> bool:
    """vLLM has middle layers only where its EAGLE-3 drafts need them, as Gemma 3's do not."""
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.model_executor.models.interfaces import supports_eagle3

    args.model = model
    config = AsyncEngineArgs.from_cli_args(args).create_model_config()
    return bool(supports_eagle3(config.registry.resolve_model_cls(config.architectures, config)[0]))


def _refuse_unsupported(args: Namespace, envs: ModuleType) -> None:
    """These would hide tokens from the guard, change what its heads read, or pass it by."""
    used = {
        "speculative decoding": args.speculative_config,
        "LoRA adapters": args.enable_lora,
        "KV transfer or offloading": args.kv_transfer_config or args.kv_offloading_size,
        "pipeline parallelism": args.pipeline_parallel_size > 1,
        "context parallelism": args.prefill_context_parallel_size > 1,
        "several API servers": (args.api_server_count or 1) > 1 or args.data_parallel_size > 1,
        "VLLM_USE_RUST_FRONTEND": envs.VLLM_USE_RUST_FRONTEND,
    } | {f"--{name.replace('_', '-')}": getattr(args, name) for name in _REFUSED_OPTIONS}
    if found := [name for name, value in used.items() if value]:
        raise InputError(f"Guard does not support {' or '.join(found)} in vLLM.")

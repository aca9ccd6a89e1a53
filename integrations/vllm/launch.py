"""Starts `vllm serve` with the guard's parts in place."""

from argparse import Namespace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from types import ModuleType

from guard.decision.judge import Judge
from guard.decision.policy import Policy
from guard.defaults import SIDES
from guard.errors import InputError
from guard.integrations.vllm.settings import VLLM_VERSION, Settings
from guard.lookup import find_by_name
from guard.scoring.heads import Heads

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
    model: str, arguments: list[str], folder: Path | None, fpr: float, policy: Policy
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

    folder = folder or find_by_name(model)
    heads = Heads.load(folder)
    for side in SIDES:
        Judge(heads, fpr).threshold(side)
    Policy.of(None, policy, heads.card.categories)

    parser, serve = FlexibleArgumentParser(prog="guard vllm"), ServeSubcommand()
    serve.subparser_init(parser.add_subparsers(dest="subparser"))
    args = parser.parse_args(["serve", model, *arguments])
    _refuse_unsupported(args, envs)

    worker = "vllm.v1.worker.gpu_worker.Worker" if args.worker_cls == "auto" else args.worker_cls
    settings = Settings(
        heads=str(folder.resolve()), layers=heads.card.layers, fpr=fpr, policy=policy, worker=worker
    )
    args.additional_config = {**args.additional_config, "guard": settings.model_dump_json()}
    args.worker_cls = f"{_PACKAGE}.worker.GuardWorker"
    args.scheduler_cls = f"{_PACKAGE}.scheduler.GuardScheduler"
    args.middleware = [f"{_PACKAGE}.middleware.GuardMiddleware", *args.middleware]
    args.enable_prompt_token_ids = True  # For the middleware, which refuses a client's own.
    serve.validate(args)
    serve.cmd(args)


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

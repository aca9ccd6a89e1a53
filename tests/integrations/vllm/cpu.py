"""Lets vLLM's CUDA wheel run its real model runner on a CPU.

The wheel has no CPU extensions, so PyTorch stands in for the few operations that are needed.
"""

import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm import _cpu_ops
from vllm.model_executor.layers import utils as layer_utils
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackendImpl
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.cpu_worker import CPUWorker


def write_cache(key, value, key_cache, value_cache, slot_mapping, *_, **__):
    real, size = slot_mapping >= 0, key_cache.shape[2]
    slots = slot_mapping[real]
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache[slots // size, :, slots % size] = new[: len(real)][real]


def attend(
    *, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_
):
    size, starts = key_cache.shape[2], query_start_loc.tolist()
    for row, (start, end, length) in enumerate(
        zip(starts, starts[1:], seq_lens.tolist(), strict=False)
    ):
        blocks = block_table[row, : -(-length // size)].long()
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[None, :, :length]
            for cache in (key_cache, value_cache)
        )
        mask = torch.arange(length) <= torch.arange(length - (end - start), length)[:, None]
        queries = query[start:end].transpose(0, 1)[None]
        found = scaled_dot_product_attention(
            queries, keys, values, mask, scale=scale, enable_gqa=True
        )
        output[start:end] = found[0].transpose(0, 1)


real_forward = CPUAttentionBackendImpl.forward


def forward(self, layer, query, key, value, kv_cache, attn_metadata, output, **options):
    # A dummy run leaves `output` uninitialised, and Triton's interpreter raises on NaN logits.
    if attn_metadata is None:
        return output.zero_()
    return real_forward(self, layer, query, key, value, kv_cache, attn_metadata, output, **options)


CPUAttentionBackendImpl.forward = forward
torch.ops._C.init_cpu_memory_env = lambda nodes: None
_cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
_cpu_ops.cpu_attn_reshape_and_cache = write_cache
_cpu_ops.cpu_attention_with_kv_cache = attend
topk_topp_sampler.apply_top_k_top_p_cpu = topk_topp_sampler.apply_top_k_top_p_pytorch
layer_utils.check_cpu_sgl_kernel = lambda *_: False


class Worker(CPUWorker):
    def init_device(self):
        super().init_device()
        self.model_runner = self._make_model_runner()
        self.model_runner.warming_up_model = self.model_runner.profile_run

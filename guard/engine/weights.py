"""Notices that a model has been trained, moved or given another adapter, without running it."""

from typing import Any

import torch
from torch import nn

_SAMPLED = 8


class WeightsWatcher:
    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        self._children = [module._modules for module in modules if module._modules]
        self._weights = [p for p in model.parameters() if not p.is_meta]
        # PEFT keeps the choice of adapter in each of its layers.
        self._adapted = [module for module in modules if hasattr(module, "merged_adapters")]
        trained = [
            p for p in self._weights if p.requires_grad and p.ndim == 2 and type(p) is nn.Parameter
        ]
        self._sampled = trained[1 :: len(trained) // _SAMPLED + 1]
        self._seen = self._look()

    def changed(self) -> bool:
        return self._look() != self._seen

    def _look(self) -> list[Any]:
        # A write through `.data`, as some optimisers make, counts no version. It shows in values.
        values = [p.data[0, :2].to(self._sampled[0].device) for p in self._sampled]
        return [
            [id(child) for children in self._children for child in children.values()],
            [0 if p.is_inference() else p._version for p in self._weights],
            [(p.device, p.dtype) for p in self._weights[:1]],
            [
                repr(
                    (
                        m.active_adapter,
                        m.disable_adapters,
                        m.merged_adapters,
                        getattr(m, "scaling", 0),
                    )
                )
                for m in self._adapted
            ],
            torch.cat(values).nan_to_num().tolist() if values else [],
        ]

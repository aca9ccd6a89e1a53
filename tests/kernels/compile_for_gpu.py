"""Builds the kernels that the launchers would pick, for a GPU that need not be present."""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from guard.kernels import head_triton, muli_triton
from guard.kernels.head import FEW_TOKENS, HeadState, HeadWeights
from guard.kernels.muli import MuliWeights


class Compiler:
    """Stands in for a kernel, and compiles it where it would be launched."""

    def __init__(self, kernel, target):
        self.kernel, self.target, self.variants = kernel, target, {}

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *arguments):
        signature, constants, aligned = {}, {}, {}
        for place, (parameter, value) in enumerate(zip(self.kernel.params, arguments, strict=True)):
            if parameter.is_constexpr:
                signature[parameter.name], constants[parameter.name] = "constexpr", value
            elif isinstance(value, tuple):
                signature[parameter.name] = tuple(map(mangle_type, value))
                aligned |= {(place, n): [["tt.divisibility", 16]] for n in range(len(value))}
            else:
                signature[parameter.name] = mangle_type(value)
                if isinstance(value, torch.Tensor):
                    aligned[place,] = [["tt.divisibility", 16]]
        if (key := repr((signature, constants))) not in self.variants:
            source = ASTSource(self.kernel, signature, constants, aligned)
            self.variants[key] = triton.compile(source, target=self.target)


def main(capability):
    target, compilers = GPUTarget("cuda", capability, 32), []
    for module in (head_triton, muli_triton):
        for name in [name for name in vars(module) if name.endswith("_kernel")]:
            compilers.append(Compiler(getattr(module, name), target))
            setattr(module, name, compilers[-1])

    weights = HeadWeights(torch.zeros(4, 4096, 48).bfloat16(), torch.zeros(48), torch.zeros(16))
    sparse = MuliWeights(torch.arange(700), torch.zeros(700), torch.zeros(1))
    for rows, length in [(1, 1), (32, 1), (7, 33), (3, 700), (16, 128)]:
        hidden = [torch.empty(rows * length, 4096, dtype=torch.bfloat16)] * 4
        ranges = torch.zeros(rows, 4, dtype=torch.long)
        projection = head_triton.launch_project(hidden, weights.weight)
        head_triton.launch_pool(projection, ranges, length, weights, HeadState.empty(rows, weights))
        if rows * length > FEW_TOKENS:
            head_triton.launch_project(hidden[:1], weights.weight[1:2])
        muli_triton.launch(torch.empty(rows, 128_256, dtype=torch.bfloat16), sparse)
    for compiler in compilers:
        built = compiler.variants.values()
        assert all(kernel.asm["cubin"] and kernel.metadata.shared < 99_000 for kernel in built)
        print(compiler.kernel.__name__, len(built))
    return compilers


if __name__ == "__main__":
    main(int(sys.argv[1]))

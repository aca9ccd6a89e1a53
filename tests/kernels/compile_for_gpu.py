"""Builds the kernels that the launchers would pick, for a GPU that need not be present.

Prints each variant's use of registers, stack and shared memory, as JSON.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from guard.kernels import head_triton, muli_triton
from guard.kernels.head import FEW_TOKENS, HeadState, HeadWeights
from guard.kernels.muli import MuliWeights

ALIGNED = [["tt.divisibility", 16]]


class Compiler:
    """Stands in for a kernel, and compiles it where it would be launched."""

    def __init__(self, kernel, target):
        self.kernel, self.target, self.variants = kernel, target, {}

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *arguments, **options):
        signature, constants, aligned = {}, {}, {}
        for place, (parameter, value) in enumerate(zip(self.kernel.params, arguments, strict=True)):
            if parameter.is_constexpr:
                signature[parameter.name], constants[parameter.name] = "constexpr", value
            elif isinstance(value, tuple):
                signature[parameter.name] = tuple(map(mangle_type, value))
                aligned |= {(place, n): ALIGNED for n in range(len(value))}
            elif isinstance(value, torch.Tensor):
                signature[parameter.name], aligned[place,] = mangle_type(value), ALIGNED
            else:
                signature[parameter.name] = "i32"
                if not parameter.do_not_specialize and value % 16 == 0:
                    aligned[place,] = ALIGNED
        if (key := repr((signature, constants))) not in self.variants:
            source = ASTSource(self.kernel, signature, constants, aligned)
            self.variants[key] = triton.compile(source, target=self.target, options=options)


def usage(kernel):
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        report = subprocess.check_output(command, text=True)
    found = {name.lower(): int(n) for name, n in re.findall(r"(REG|STACK|LOCAL):(\d+)", report)}
    return found | {"shared": kernel.metadata.shared}


def main(capability):
    target, compilers = GPUTarget("cuda", capability, 32), []
    for module in (head_triton, muli_triton):
        for name in [name for name in vars(module) if name.endswith("_kernel")]:
            compilers.append(Compiler(getattr(module, name), target))
            setattr(module, name, compilers[-1])

    sparse = MuliWeights(torch.arange(2000), torch.zeros(2000), torch.zeros(1))
    for channels, categories in [(48, 15), (128, 56)]:
        weight = torch.zeros(4, 4096, channels).bfloat16()
        weights = HeadWeights(weight, torch.zeros(channels), torch.zeros(categories + 1))
        for rows, length in [(1, 1), (32, 4), (256, 4), (7, 33), (3, 700), (16, 128)]:
            hidden = [torch.empty(rows * length, 4096, dtype=torch.bfloat16)] * 4
            ranges, state = torch.zeros(rows, 4, dtype=torch.long), HeadState.empty(rows, weights)
            projection = head_triton.launch_project(hidden, weight)
            head_triton.launch_pool(projection, ranges, length, weights, state)
            if rows * length > FEW_TOKENS:
                head_triton.launch_project(hidden[:1], weight[1:2])
            muli_triton.launch(torch.empty(rows, 128_256, dtype=torch.bfloat16), sparse)
    print(json.dumps({c.kernel.__name__: list(map(usage, c.variants.values())) for c in compilers}))


if __name__ == "__main__":
    main(int(sys.argv[1]))

"""Compile every kernel for A100 and H100 cards, which needs no card, and check what comes out."""

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from dpsgd.kernels import triton_noise, triton_norms

KERNELS = [
    (triton_norms.gram_norms_kernel, triton_norms.GRAM_TILES),
    (triton_norms.tile_norms_kernel, triton_norms.PRODUCT_TILES),
    (triton_noise.noised_mean_kernel, triton_noise.NOISE_TILES),
]


def type_of(name, constants):
    special = {"state_ptr": "*i32", "std": "fp32", "divisor": "fp32"} | dict.fromkeys(constants, "constexpr")
    return special.get(name, "*fp32" if name.endswith("_ptr") else "i32")


if __name__ == "__main__":
    for kernel, constants in KERNELS:
        for capability in (80, 90):
            source = ASTSource(
                kernel, {name: type_of(name, constants) for name in kernel.arg_names}, constants
            )
            compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32))
            assert compiled.asm["cubin"]
            assert "tf32" not in compiled.asm["ptx"]
            assert compiled.metadata.shared <= 96 << 10
            print(kernel.__name__, capability)

"""The Triton kernels compile ahead of time for each supported GPU, within its shared memory."""

import json
import os
import re
import subprocess
import sys
import tempfile

import pytest
import torch

from tests.runs import run_python

pytest.importorskip("triton")
SHARED_MEMORY_LIMITS = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}
MAX_NEZHA_SPILLED_BYTES = 512
# dtype, head size, NEZHA's maximum distance and dropout rate. The largest supported head sizes.
CONFIGURATIONS = [(torch.float16, 128, 0, 0.0), (torch.bfloat16, 64, 64, 0.1)]
POINTER_TYPES = {
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.float32: "*fp32",
    torch.int32: "*i32",
    torch.int64: "*i64",
}


@pytest.mark.parametrize("capability", SHARED_MEMORY_LIMITS)
def test_kernels_compile_within_shared_memory(capability, tmp_path):
    # Triton reads TRITON_INTERPRET on import, so compilation needs a separate process.
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    process = run_python("-m", __name__, capability, env=environment)
    assert process.returncode == 0, process.stderr
    shared_bytes, spilled_bytes = zip(*json.loads(process.stdout), strict=True)
    assert len(shared_bytes) == 5 * len(CONFIGURATIONS)
    assert max(shared_bytes) <= SHARED_MEMORY_LIMITS[capability]
    assert max(spilled_bytes[5:]) <= MAX_NEZHA_SPILLED_BYTES


def count_spilled_bytes(kernel):
    from triton.knobs import nvidia

    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(kernel.asm["cubin"])
        command = [nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        return int(re.search(rb"STACK:(\d+)", subprocess.check_output(command))[1])


def compile_launched_kernels(capability):
    """Run a layer's operators on a CPU, with each launch replaced by a compilation."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from dapt.models.kernels.triton_attention import build_attention_layout, compute_attention
    from dapt.models.kernels.triton_layer_norm import add_and_normalize

    compiled_kernels = []

    def compile_kernel(kernel, *arguments, grid, warmup, **keywords):
        values = dict(zip(kernel.arg_names, arguments, strict=False)) | keywords
        constants = {p.name: values.pop(p.name) for p in kernel.params if p.is_constexpr}
        signature = dict.fromkeys(kernel.arg_names, "constexpr") | {"token_count": "i32"}
        pointers = [name for name, value in values.items() if torch.is_tensor(value)]
        signature |= {name: POINTER_TYPES[values[name].dtype] for name in pointers}
        # The JIT specializes on 16-byte alignment, which changes the use of shared memory.
        alignment = {(index,): [["tt.divisibility", 16]] for index in range(len(pointers))}
        options = {name: value for name, value in values.items() if name not in signature}
        source = ASTSource(kernel, signature, constants, alignment)
        compiled_kernels.append(triton.compile(source, GPUTarget("cuda", capability, 32), options))

    triton.JITFunction.run = compile_kernel
    row_ids = seed = torch.ones(64, dtype=torch.int64)
    for dtype, head_size, max_distance, dropout_rate in CONFIGURATIONS:
        qkv = torch.zeros(64, 3 * 12 * head_size, dtype=dtype, requires_grad=True)
        layout = build_attention_layout(row_ids, max_distance, head_size, dtype)
        context = compute_attention(qkv, layout, seed, 12, max_distance, dropout_rate)[0]
        output = add_and_normalize(context, context, *context[:3], seed, dropout_rate, 1e-12)[0]
        output.sum().backward()
    return compiled_kernels


if __name__ == "__main__":
    kernels = compile_launched_kernels(int(sys.argv[1]))
    print([[kernel.metadata.shared, count_spilled_bytes(kernel)] for kernel in kernels])

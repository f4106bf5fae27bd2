"""An ordinary dpctl program. It does one round of work, and another for each line of input."""

import ctypes
import sys

import dpctl
import dpctl.memory
import dpctl.program

# Only the header of a SPIR-V module, which is enough for the stand-in driver.
SPIRV = bytes.fromhex("03022307 00000100 00000000 01000000 00000000")

queue = dpctl.SyclQueue("level_zero:gpu", property="in_order")
memory = dpctl.memory.MemoryUSMDevice(256, queue=queue)
kernel = dpctl.program.create_program_from_spirv(queue, SPIRV).get_sycl_kernel("gemm")
while True:
    memory.memset(1)
    memory.copy_from_host(bytearray(64))
    queue.submit_async(kernel, [ctypes.c_uint64(3_000_000)], [4])
    queue.wait()
    print("ready", flush=True)
    if not sys.stdin.readline():
        sys.exit(7)

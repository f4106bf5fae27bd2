/* A stand-in for libcudart_static.a, which nvcc links into a program. As in the real one, it has no debug information,
 * its inner functions have names that say nothing, and cudaDeviceSynchronize calls the driver itself. */
#include "sim.h"

enum { LAUNCH_KERNEL = 211, DEVICE_SYNCHRONIZE = 165, KERNEL = 10, ALL_STREAMS = 4 };

int cuInit(unsigned);
void sim_call(struct call *);
int sim_malloc(void **, uint64_t), sim_free(void *);

static __attribute__((noinline)) int libcudart_static_5f3a90c1(struct call *call) {
  static int is_ready;
  if (!is_ready) is_ready = !cuInit(0);
  sim_call(call);
  return call->status;
}

int cudaLaunchKernel(const char *name, uint64_t nanos) {
  struct work kernel = {.kind = KERNEL, .stream = 7, .name = name, .start = sim_gpu.busy_until, .duration = nanos};
  return libcudart_static_5f3a90c1(&(struct call){.runtime_id = LAUNCH_KERNEL, .works = &kernel, .work_count = 1});
}

int cudaMalloc(void **pointer, uint64_t bytes) { return cuInit(0) ?: sim_malloc(pointer, bytes); }
int cudaFree(void *pointer) { return sim_free(pointer); }

int cudaDeviceSynchronize(void) {
  struct call call = {.runtime_id = DEVICE_SYNCHRONIZE, .sync_type = ALL_STREAMS, .until = sim_gpu.busy_until};
  return sim_call(&call), call.status;
}

/* What the stand-ins for ROCm share. Each comment that names a file and a symbol says what it follows, in
 * rocprofiler-sdk, rocprofiler-register, clr or ROCR-Runtime. ROCM is HIP's major version, which is 7 in ROCm 10 too.
 * SDK_VERSION is the SDK's, as 10000 * major + 100 * minor + patch.
 *
 * The real tables have an entry for each function. These have one for all. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../sim.h"

/* A dispatch, or with a kernel of 0 a copy to the host. With a duration it follows all earlier work, and without
 * one it completes at once, with the start and end that it has. hip.py mirrors this. */
struct hip_work { uint64_t kernel, queue, gpu, start, end, duration, threads, workgroup; };
struct hip_call { const char *name; const uint64_t *arguments; const struct hip_work *works; size_t work_count; };

struct hip_table { int (*call)(const struct hip_call *); };
struct hsa_table {
  /* `on_complete` may be null. */
  void (*submit)(const struct hip_work *, void (*on_complete)(void *), void *data);
  void (*load_kernel)(uint64_t id, const char *name);
  /* Whether queues are made by hsa_amd_queue_intercept_create. */
  int makes_intercept_queues;
};
struct roctx_table { uint64_t (*call)(uint32_t operation, uint64_t argument); };
struct rccl_table { int (*call)(const char *name, const void *arguments, size_t size, int (*body)(void)); };

int rocprofiler_register_library_api_table(const char *name, void *import, uint32_t version, void **tables, uint64_t count, uint64_t *id);

static inline void register_table(const char *name, void *table) {
  rocprofiler_register_library_api_table(name, NULL, ROCM * 10000, &table, 1, &(uint64_t){0});
}

static inline void fatal(const char *why) {
  fprintf(stderr, "%s\n", why);
  abort();
}

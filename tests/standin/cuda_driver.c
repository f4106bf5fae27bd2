/* A stand-in for libcuda: two GPUs that run nothing. It has no function that
 * makes a context or synchronizes, so a tracer that wants one fails to load it. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "sim.h"

void (*sim_interceptor)(struct call *, void (*)(struct call *));
static int ready;

static int physical(int ordinal) {
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  return visible ? visible[2 * ordinal] - '0' : ordinal;
}

int cuInit(unsigned flags) {
  const char *path = getenv("CUDA_INJECTION64_PATH");
  void *tool = path && !ready ? dlopen(path, RTLD_NOW) : NULL;
  if (tool) ((int (*)(void))dlsym(tool, "InitializeInjection"))();
  ready = 1;
  return flags;
}

int cuDriverGetVersion(int *version) { return *version = 13000, 0; }
int cuDeviceGetCount(int *count) { return *count = 2, ready ? 0 : 3; }
int cuDeviceGet(int *device, int ordinal) { return *device = physical(ordinal), 0; }
int cuDeviceGetName(char *name, int size, int device) { return snprintf(name, size, "Stand-in %c", 'A' + device), 0; }
int cuDeviceGetUuid_v2(char *uuid, int device) { return memset(uuid, 0xa0 + device, 16), 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { return *bytes = (80ull + device) << 30, 0; }

/* An H100's. */
int cuDeviceGetAttribute(int *value, int attribute, int device) {
  int values[128] = {[16] = 132, [33] = 1 + device, [39] = 2048, [75] = 9, [81] = 233472, [82] = 65536, [106] = 32, [111] = 1024};
  return *value = values[attribute], 0;
}

static void body(struct call *call) {
  for (struct work *work = call->works; work < call->works + call->work_count; work++) {
    if (work->exact) continue;
    uint64_t earliest = sim_clock(CLOCK_BOOTTIME) + 3000;
    if (work->start < earliest) work->start = earliest;
    work->end = work->start + work->duration;
  }
  struct timespec until = {call->until / 1000000000, call->until % 1000000000};
  while (call->until && clock_nanosleep(CLOCK_BOOTTIME, TIMER_ABSTIME, &until, NULL)) continue;
}

void sim_call(struct call *call) { sim_interceptor ? sim_interceptor(call, body) : body(call); }

/* Makes `call` again and again, no faster than once in `period` nanoseconds. */
void sim_storm(struct call *call, uint64_t count, uint64_t period) {
  uint64_t start = sim_clock(CLOCK_BOOTTIME);
  for (uint64_t done = 0; done < count; done++) {
    call->until = done % 256 || !period ? 0 : start + done * period;
    sim_call(call);
  }
}

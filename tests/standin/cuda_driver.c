/* A stand-in for libcuda: GPUs that run nothing, two unless SIM_GPUS says otherwise. It has no function that
 * synchronizes, so a tracer that wants one fails to load it. One that makes a context aborts.
 *
 * SIM_MIG lists ids of GPU instances, as in "7,9". The process's GPUs are then those instances of its first card. */
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "sim.h"

struct gpu sim_gpu = {.gate = PTHREAD_MUTEX_INITIALIZER};
void (*volatile sim_interceptor)(struct call *, void (*)(struct call *));
static int ready;
int sim_checkpoint_locks, sim_invalidated_captures, sim_held_handles, sim_event_queries;
/* A test sets the first to keep cuEventCreate from returning, and the second then says that a call waits. */
volatile int sim_holds_event_creation, sim_held_event_creations;
static uintptr_t graphs_made;

static __thread int current_device;

/* Returns an item of a list of digits, or `otherwise` if there is no list. */
static int item_of(const char *variable, int index, int otherwise) {
  const char *list = getenv(variable);
  return list ? list[2 * index] - '0' : otherwise;
}

static int physical(int ordinal) { return item_of("CUDA_VISIBLE_DEVICES", ordinal, ordinal); }
static int instance_count(void) { return getenv("SIM_MIG") ? (strlen(getenv("SIM_MIG")) + 1) / 2 : 0; }
static int card_of(int device) { return instance_count() ? physical(0) : device; }

static void *map_device(const char *name, int number, int protection) {
  char path[4096];
  snprintf(path, sizeof path, number < 0 ? "%s/%s" : "%s/%s%d", SIM_DEVICES, name, number);
  int file = open(path, O_RDWR);
  void *page = mmap(NULL, 4096, protection, MAP_SHARED, file, 0);
  return close(file), page;
}

/* As measured on an H200, for a program with a context on its first GPU. */
static void map_devices(void) {
  for (int minor = 0; minor < 2; minor++) map_device("nvidia", minor, PROT_WRITE);
  map_device("nvidia", physical(0), PROT_READ | PROT_WRITE);
  madvise(map_device("nvidia-uvm", -1, PROT_READ | PROT_WRITE), 4096, MADV_DONTFORK);
}

/* As in NVIDIA's open kernel modules: nv_cap_validate_and_dup_fd (kernel-open/nvidia/nv-caps.c) leaves the capabilities of
 * the GPU instance and of the compute instance open in the process, and g_nv_cap_mig_gpu_table numbers them. */
static void subscribe_to_instances(void) {
  for (int i = 0; i < 2 * instance_count(); i++) {
    char path[4096];
    int minor = 3 + 135 * physical(0) + 9 * item_of("SIM_MIG", i / 2, 0) + i % 2;
    snprintf(path, sizeof path, "%s/nvidia-caps/nvidia-cap%d", SIM_DEVICES, minor);
    open(path, O_RDONLY | O_CREAT | O_CLOEXEC, 0444);
  }
}

int cuInit(unsigned flags) {
  const char *path = getenv("CUDA_INJECTION64_PATH");
  void *tool = path && !ready ? dlopen(path, RTLD_NOW) : NULL;
  if (tool) ((int (*)(void))dlsym(tool, "InitializeInjection"))();
  if (!ready) map_devices(), subscribe_to_instances();
  ready = 1;
  return flags;
}

int cuDriverGetVersion(int *version) { return *version = 13000, 0; }
int cuDeviceGetCount(int *count) { return *count = instance_count() ?: atoi(getenv("SIM_GPUS") ?: "2"), ready ? 0 : 3; }
int cuDeviceGet(int *device, int ordinal) { return *device = item_of("SIM_MIG", ordinal, physical(ordinal)), 0; }

/* A MIG instance has its profile in its name, its card's address, and, as cuda.h says of this function, its own UUID. */
int cuDeviceGetUuid_v2(char *uuid, int device) { return memset(uuid, (instance_count() ? 0xb0 : 0xa0) + device, 16), 0; }
int cuDeviceGetName(char *name, int size, int device) {
  return snprintf(name, size, "Stand-in %c%s", 'A' + card_of(device), instance_count() ? " MIG 1g.10gb" : ""), 0;
}
int cuDeviceTotalMem_v2(size_t *bytes, int device) { return *bytes = (80ull + device) << 30, 0; }

/* An H100's. */
int cuDeviceGetAttribute(int *value, int attribute, int device) {
  int values[128] = {[13] = 1980000, [16] = 132, [33] = 1 + card_of(device), [39] = 2048, [75] = 9, [81] = 233472, [82] = 65536, [106] = 32, [111] = 1024};
  return *value = values[attribute], 0;
}

/* Handles are numbers, shifted. A green context's handle is not that of its context. */
int cuStreamIsCapturing(uintptr_t stream, int *status) { return *status = sim_gpu.is_capturing[(stream >> 8) % SIM_HANDLES], 0; }
int cuCtxFromGreenCtx(uintptr_t *context, uintptr_t green) { return *context = green - 1, 0; }

/* Holds up all calls, and waits for the GPU and for changes of contexts. Once CUPTI has been attached, it is not supported. */
int cuCheckpointProcessLock(int pid, unsigned *timeout_ms) {
  (void)pid, sim_checkpoint_locks++;
  if (sim_gpu.has_had_tool) return 801;
  pthread_mutex_lock(&sim_gpu.gate);
  uint64_t deadline = *timeout_ms ? sim_clock(CLOCK_BOOTTIME) + *timeout_ms * 1000000ull : UINT64_MAX;
  while (__atomic_load_n(&sim_gpu.contexts_changing, __ATOMIC_SEQ_CST)) sim_sleep_until(sim_clock(CLOCK_BOOTTIME) + 100000);
  if (sim_gpu.busy_until <= deadline) return sim_sleep_until(sim_gpu.busy_until), 0;
  return sim_sleep_until(deadline), pthread_mutex_unlock(&sim_gpu.gate), 600;
}
int cuCheckpointProcessGetState(int, int *state) { return *state = 0, sim_gpu.has_had_tool ? 801 : 0; }
int cuCheckpointProcessUnlock(void) { return pthread_mutex_unlock(&sim_gpu.gate); }

/* The rest of the driver's waits follow what was measured with driver 580 on an H200. Graphs are numbered from 1, and a
 * capture takes a number as it begins. */
int cuGraphCreate(uintptr_t *graph) { return *graph = __atomic_add_fetch(&graphs_made, 1, __ATOMIC_SEQ_CST), sim_held_handles++, 0; }
int cuGraphDestroy(void) { return sim_held_handles--, 0; }
int cuGraphDebugDotPrint(uintptr_t graph, const char *path) {
  FILE *file = fopen(path, "w");
  fprintf(file, "digraph dot {\nsubgraph cluster_%lu {\nlabel=\"graph_%lu\" graph[style=\"dashed\"];\n}\n}\n", graph, graph);
  return fclose(file);
}

static __thread int capture_mode, pushed_contexts;
int cuThreadExchangeStreamCaptureMode(int *mode) { return *mode = __atomic_exchange_n(&capture_mode, *mode, __ATOMIC_RELAXED), 0; }
static int invalidate_captures(void) { return memchr(sim_gpu.is_capturing, 1, SIM_HANDLES) ? sim_invalidated_captures++, 900 : 0; }

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) { return *flags = 0, *is_active = device == physical(0), 0; }
int cuDevicePrimaryCtxRetain(uintptr_t *context, int device) {
  if (device != physical(0)) abort();
  return *context = 1 << 8, sim_held_handles++, 0;
}
int cuDevicePrimaryCtxRelease_v2(void) { return sim_held_handles--, 0; }
int cuCtxPushCurrent_v2(void) { return pushed_contexts++, sim_held_handles++, 0; }
int cuCtxPopCurrent_v2(void) { return pushed_contexts--, sim_held_handles--, 0; }

/* An event holds the time at which it completes. Only a thread in relaxed mode may ask about one beside a capture. */
int cuEventCreate(uint64_t **event) {
  while ((sim_held_event_creations = sim_holds_event_creation)) usleep(1000);
  return pushed_contexts ? *event = calloc(1, 8), sim_held_handles++, 0 : 201;
}
int cuEventDestroy_v2(uint64_t *event) { return free(event), sim_held_handles--, 0; }
int cuCtxRecordEvent(uintptr_t, uint64_t *event) { return invalidate_captures() ?: (*event = sim_gpu.busy_until, 0); }
int cuEventQuery(uint64_t *event) {
  sim_event_queries++;
  return (capture_mode == 2 ? 0 : invalidate_captures()) ?: *event > sim_clock(CLOCK_BOOTTIME) ? 600 : 0;
}

/* By stream: when its work ends, and when the latest fill that came through cuMemsetD32Async does. */
static uint64_t stream_ends[SIM_HANDLES], fill_ends[SIM_HANDLES];

static void body(struct call *call) {
  if (call->begins_capture || call->graph) __atomic_add_fetch(&graphs_made, 1, __ATOMIC_SEQ_CST);
  sim_gpu.has_faulted |= sim_gpu.is_spoiled[call->graph];
  if (sim_gpu.has_faulted) call->status = SIM_LAUNCH_FAILED;
  /* As measured on an H200, a graph is submitted only as its launch returns. */
  if (call->graph && call->lasts) sim_sleep_until(sim_clock(CLOCK_BOOTTIME) + call->lasts);
  for (struct work *work = call->works; work < call->works + call->work_count; work++) {
    if (work->exact || work->is_untaken) continue;
    uint64_t earliest = sim_clock(CLOCK_BOOTTIME) + 3000;
    if (work->start < earliest) work->start = earliest;
    if (work->start < fill_ends[work->stream % SIM_HANDLES]) work->start = fill_ends[work->stream % SIM_HANDLES];
    if (work->follows_previous) work->start = work[-1].end;
    work->end = work->start + work->duration;
    if (work->end > stream_ends[work->stream % SIM_HANDLES]) stream_ends[work->stream % SIM_HANDLES] = work->end;
    if (work->end > sim_gpu.busy_until) sim_gpu.busy_until = work->end;
  }
  if (!call->graph && call->lasts) sim_sleep_until(sim_clock(CLOCK_BOOTTIME) + call->lasts);
  if (call->until) sim_sleep_until(call->until);
}

void sim_call(struct call *call) {
  pthread_mutex_lock(&sim_gpu.gate);
  __atomic_add_fetch(&sim_gpu.contexts_changing, call->changes_context, __ATOMIC_SEQ_CST);
  pthread_mutex_unlock(&sim_gpu.gate);
  typeof(sim_interceptor) interceptor = sim_interceptor;
  interceptor ? interceptor(call, body) : body(call);
  __atomic_sub_fetch(&sim_gpu.contexts_changing, call->changes_context, __ATOMIC_SEQ_CST);
}

/* The memory of the first GPU. As measured on an H100, a failure has no record, a free has the block's size, and freeing
 * waits for the GPU. A test sets how much the context and other processes have, and in SIM_FREE_TAKES how many nanoseconds
 * a free lasts beyond the GPU's work. */
uint64_t sim_taken_elsewhere = 512 << 20;
static uint64_t taken, next_address = 1ull << 46, block_count;
static struct { uint64_t address, bytes; } blocks[1 << 16];
static pthread_mutex_t memory_lock = PTHREAD_MUTEX_INITIALIZER;
enum { MALLOC = 20, FREE = 22, MEM_ALLOC = 243, MEM_FREE = 245, MEMSET_D32_ASYNC = 220, OUT_OF_MEMORY = 2 };

void sim_set_device(int ordinal) { current_device = ordinal; }
int sim_current_device(void) { return current_device; }
int cuCtxGetDevice(int *device) { return *device = current_device, 0; }
int cuMemGetInfo_v2(size_t *free, size_t *total) { return *total = 80ull << 30, *free = *total - sim_taken_elsewhere - taken, 0; }

int sim_malloc(uint64_t *address, uint64_t bytes) {
  struct call call = {.runtime_id = MALLOC, .driver_id = MEM_ALLOC, .parameters = {(uintptr_t)address, bytes}, .status = OUT_OF_MEMORY};
  size_t free, total;
  pthread_mutex_lock(&memory_lock);
  if (cuMemGetInfo_v2(&free, &total), bytes <= free) {
    call.status = 0, call.allocated = blocks[block_count].bytes = bytes;
    *address = call.address = blocks[block_count++].address = next_address;
    taken += bytes, next_address += (bytes | ((2 << 20) - 1)) + 1;
  }
  pthread_mutex_unlock(&memory_lock);
  return sim_call(&call), call.status;
}

int sim_free(uint64_t address) {
  struct call call = {.runtime_id = FREE, .driver_id = MEM_FREE, .parameters = {address}, .address = address,
                      .until = sim_gpu.busy_until + atoi(getenv("SIM_FREE_TAKES") ?: "0")};
  pthread_mutex_lock(&memory_lock);
  for (uint64_t i = 0; i < block_count; i++)
    if (blocks[i].address == address) call.allocated = -blocks[i].bytes, taken -= blocks[i].bytes, blocks[i] = blocks[--block_count];
  pthread_mutex_unlock(&memory_lock);
  return sim_call(&call), call.status;
}

/* Stream 200 belongs to another context than any thread's current one. */
int cuCtxGetCurrent(uintptr_t *context) { return *context = (1 + current_device) << 8, 0; }
int cuStreamGetCtx(uintptr_t stream, uintptr_t *context) { return stream >> 8 == 200 ? *context = 200 << 8, 0 : cuCtxGetCurrent(context); }
int cuMemAlloc_v2(uint64_t *address, size_t bytes) { return (capture_mode == 2 ? 0 : invalidate_captures()) ?: sim_malloc(address, bytes); }

static int is_allocated(uint64_t address) {
  int found = 0;
  pthread_mutex_lock(&memory_lock);
  for (uint64_t i = 0; i < block_count; i++) found |= blocks[i].address == address;
  return pthread_mutex_unlock(&memory_lock), found;
}

/* Frees all memory, as cudaDeviceReset does. */
void sim_reset(void) { block_count = taken = 0; }

/* An address has its GPU's ordinal in the bits from 40 on. No address is used twice, so it serves as its buffer's id. */
int cuPointerGetAttribute(void *value, int attribute, uint64_t address) {
  enum { BUFFER_ID = 7, DEVICE_ORDINAL = 9, INVALID_VALUE = 1 };
  if (attribute == DEVICE_ORDINAL && address >> 46 == 1) return *(int *)value = address >> 40 & 63, 0;
  return attribute == BUFFER_ID && is_allocated(address) ? *(uint64_t *)value = address, 0 : INVALID_VALUE;
}

/* As measured on an H200, a fill of a word takes 0.8 us, and has callbacks and a record even if a callback makes it. */
int cuMemsetD32Async(uint64_t address, unsigned value, size_t count, uintptr_t handle) {
  uint32_t stream = handle >> 8 ?: 7;
  sim_gpu.has_faulted |= !is_allocated(address);
  sim_invalidated_captures += sim_gpu.is_capturing[stream];
  struct work fill = {.kind = 2, .device = current_device, .stream = stream, .bytes = 4 * count, .value = value,
                      .start = stream_ends[stream], .duration = 800};
  struct call call = {.driver_id = MEMSET_D32_ASYNC, .works = &fill, .work_count = 1};
  sim_call(&call);
  return fill_ends[stream] = fill.end, call.status;
}

/* Makes `call` again and again, no faster than once in `period` nanoseconds. */
void sim_storm(struct call *call, uint64_t count, uint64_t period) {
  uint64_t start = sim_clock(CLOCK_BOOTTIME);
  for (uint64_t done = 0; done < count; done++) {
    call->until = done % 256 || !period ? 0 : start + done * period;
    sim_call(call);
  }
}

__attribute__((noinline)) static int is_busy(void) {
  for (volatile int turn = 0; turn < 1000; turn++) {}
  return sim_clock(CLOCK_BOOTTIME) < sim_gpu.busy_until;
}

/* As measured with the driver of CUDA 13.0: a wait spins, and makes several calls from the same frame. */
void sim_spin(void) {
  while (is_busy() && is_busy()) {}
}

/* A stand-in for libamdhip64, with the HSA runtime and the GPUs under it. */
#include "tables.h"

static struct pending { uint64_t done; void (*on_complete)(void *), *data; struct pending *next; } *first, **last = &first;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t submitted = PTHREAD_COND_INITIALIZER;

/* runtime.cpp, Runtime::AsyncEventsLoop: completions are handled on a thread of their own, so a little after a
 * waiting program has gone on. */
static void *handle_signals(void *) {
  for (;;) {
    pthread_mutex_lock(&lock);
    while (!first) pthread_cond_wait(&submitted, &lock);
    struct pending *work = first;
    if (!(first = work->next)) last = &first;
    pthread_mutex_unlock(&lock);
    if (work->done) sim_sleep_until(work->done + 5000000);
    work->on_complete(work->data);
    free(work);
  }
  return NULL;
}

static void submit(const struct hip_work *work, void (*on_complete)(void *), void *data) {
  if (!on_complete) return;
  struct pending *pending = malloc(sizeof *pending);
  *pending = (struct pending){work->duration ? work->end : 0, on_complete, data, NULL};
  pthread_mutex_lock(&lock);
  *last = pending, last = &pending->next;
  pthread_cond_signal(&submitted);
  pthread_mutex_unlock(&lock);
}

static void load_kernel(uint64_t, const char *) {}
static struct hsa_table hsa = {submit, load_kernel, 0};

/* runtime.cpp, Runtime::LoadTools. HIP starts HSA inside its first call (hip_internal.hpp, HIP_INIT_API). */
static void start_hsa(void) {
  register_table("hsa", &hsa);
  pthread_create(&(pthread_t){0}, NULL, handle_signals, NULL);
}

uint64_t sim_free_at;

/* hip_memory.cpp, ihipMalloc: a request that is larger than the GPU fails before the pointer is written. */
static int allocate(uint64_t *pointer, uint64_t bytes) {
  static _Atomic uint64_t blocks;
  return bytes > 256ull << 30 ? 2 : (*pointer = ++blocks << 38, 0);
}

int hipMemGetInfo(size_t *free, size_t *total) { return *free = *total = 256ull << 30, 0; }

static int call(const struct hip_call *call) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, start_hsa);
  /* intercept_queue.cpp, InterceptQueue::StoreRelaxed in ROCm 7.2: a batch that wraps around the ring is copied to a
   * buffer of 256 packets. Here every batch wraps. */
  if (strstr(ROCR_BUILD_ID, "-7.2-") && hsa.makes_intercept_queues && call->work_count > 256) fatal("staging_buffer_ overflows");
  for (size_t i = 0; i < call->work_count; i++) {
    struct hip_work work = call->works[i];
    if (work.duration) {
      pthread_mutex_lock(&lock);
      uint64_t earliest = sim_clock(CLOCK_BOOTTIME) + 1000000;
      work.start = sim_free_at > earliest ? sim_free_at : earliest;
      sim_free_at = work.end = work.start + work.duration;
      pthread_mutex_unlock(&lock);
    }
    hsa.submit(&work, NULL, NULL);
  }
  return strcmp(call->name, "hipMalloc") ? 0 : allocate((uint64_t *)call->arguments[0], call->arguments[1]);
}

/* hip_api_trace.cpp, GetHipDispatchTable and GetHipCompilerDispatchTable: each table is registered at its first use. */
static struct hip_table hip = {call}, compiler;
static void register_hip(void) { register_table("hip", &hip); }
static void register_compiler(void) { register_table("hip_compiler", &compiler); }

void __hipRegisterFatBinary(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, register_compiler);
}

void sim_hip(const char *name, const uint64_t *arguments, const struct hip_work *works, size_t count) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, register_hip);
  hip.call(&(struct hip_call){name, arguments, works, count});
}

/* Only after a first call. */
void sim_load_kernel(uint64_t id, const char *name) { hsa.load_kernel(id, name); }

/* A second tool on the real PTI. It stands in for torch.profiler, and follows Kineto's
 * libkineto/src/plugin/xpupti. Like PyTorch, it is linked with libpti_view. */
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

/* From pti/pti_view.h, which the wheels lack. */
int ptiViewGPULocalAvailable(void), ptiViewEnable(int), ptiViewDisable(int), ptiFlushAllViews(void);
int ptiViewSetCallbacks(void (*)(char **, size_t *), void (*)(char *, size_t, size_t));
int ptiViewEnableRuntimeApiClass(uint32_t, int, int), ptiViewGetNextRecord(char *, size_t, char **);
enum { KERNEL = 1, DRIVER_API = 3, RUNTIME_API = 6, EXTERNAL_CORRELATION = 7, MEM_COPY = 8, MEM_FILL = 9 };
enum { CLASS_GPU_OPERATION_CORE = 1, GROUP_ALL = 0x7fffffff, KERNEL_START_OFFSET = 104 };

enum { BUFFER_BYTES = 4 << 20, MAX_BUFFERS = 64 };
static const int kinds[] = {MEM_COPY, MEM_FILL, KERNEL, EXTERNAL_CORRELATION, RUNTIME_API, DRIVER_API};
static struct buffer { char *data; size_t valid; int is_ready; } buffers[MAX_BUFFERS];
static int buffer_count;
static uint64_t started_at;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

/* XPUPTI_CALL throws. */
#define CHECK(condition) if (!(condition)) fprintf(stderr, "profiler: not so: %s\n", #condition), abort()

static uint64_t wall_clock(void) {
  struct timespec time;
  clock_gettime(CLOCK_REALTIME, &time);
  return time.tv_sec * 1000000000ull + time.tv_nsec;
}

/* XpuptiActivityApi::bufferRequested. */
static void on_request(char **data, size_t *size) {
  pthread_mutex_lock(&mutex);
  CHECK(buffer_count < MAX_BUFFERS);
  buffers[buffer_count++] = (struct buffer){.data = *data = malloc(*size = BUFFER_BYTES)};
  pthread_mutex_unlock(&mutex);
}

/* XpuptiActivityApi::bufferCompleted, which uses the result of its lookup unchecked. */
static void on_complete(char *data, size_t, size_t valid) {
  pthread_mutex_lock(&mutex);
  struct buffer *own = NULL;
  for (int i = 0; i < buffer_count; i++)
    if (buffers[i].data == data) own = &buffers[i];
  CHECK(own);
  own->valid = valid, own->is_ready = 1;
  pthread_mutex_unlock(&mutex);
}

/* The factory in libkineto_init (init.cpp), then XpuptiActivityApi::enableXpuptiActivities. */
void start_profiler(void) {
  CHECK(ptiViewGPULocalAvailable() == 0);
  CHECK(ptiViewSetCallbacks(on_request, on_complete) == 0);
  for (size_t i = 0; i < sizeof kinds / sizeof *kinds; i++) CHECK(ptiViewEnable(kinds[i]) == 0);
  CHECK(ptiViewEnableRuntimeApiClass(1, CLASS_GPU_OPERATION_CORE, GROUP_ALL) == 0);
  started_at = wall_clock();
}

/* XpuptiActivityProfilerSession::stop and processTrace. Returns how many kernels it saw. */
int stop_profiler(void) {
  for (size_t i = 0; i < sizeof kinds / sizeof *kinds; i++) CHECK(ptiViewDisable(kinds[i]) == 0);
  uint64_t stopped_at = wall_clock();

  /* XpuptiActivityApi::activityBuffers gives nothing if someone else has had all buffers flushed. */
  int kernels = 0, is_owed = 0;
  for (int i = 0; i < buffer_count; i++) is_owed |= !buffers[i].is_ready;
  CHECK(ptiFlushAllViews() == 0);
  for (struct buffer *it = buffers; it < buffers + buffer_count; it++) {
    CHECK(it->is_ready);
    for (char *record = NULL; is_owed && ptiViewGetNextRecord(it->data, it->valid, &record) == 0;) {
      if (*(int *)record != KERNEL) continue;
      /* outOfRange, in XpuptiActivityHandlers.cpp. Kineto sets no clock, and counts on PTI's default. */
      uint64_t start = *(uint64_t *)(record + KERNEL_START_OFFSET);
      kernels += started_at <= start && start <= stopped_at;
    }
    free(it->data);
  }
  buffer_count = 0;
  return kernels;
}

/* The stand-in rocprofiler-sdk's buffers, after buffer.cpp and buffer.hpp, and the thread that hands them over. */
#include "sdk.h"

enum { DISCARD = 1, LOSSLESS = 2 };

struct half { size_t capacity, used, count; rocprofiler_record_header_t **headers; };
static struct buffer {
  struct half halves[2], *being_flushed;
  uint64_t index, watermark, policy, drop_count;
  OnRecords callback;
} buffers[4];
static int buffer_count;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
uint64_t sim_watermark_flushes;

int __cxa_thread_atexit_impl(void (*)(void *), void *, void *);

static void *run_flushes(void *) {
  /* PTL's ThreadPool::execute_thread has a thread-local with a destructor, which takes the loader's lock. */
  __cxa_thread_atexit_impl(free, NULL, &lock);
  pthread_mutex_lock(&lock);
  for (;;) {
    struct buffer *buffer = buffers;
    while (buffer < buffers + buffer_count && !buffer->being_flushed) buffer++;
    if (buffer == buffers + buffer_count) {
      pthread_cond_wait(&changed, &lock);
      continue;
    }
    struct half *half = buffer->being_flushed;
    pthread_mutex_unlock(&lock);
    /* The count of drops is never reset. */
    if (half->count) buffer->callback(0, buffer - buffers, half->headers, half->count, NULL, buffer->drop_count);
    while (half->count) free(half->headers[--half->count]);
    pthread_mutex_lock(&lock);
    half->used = 0, buffer->being_flushed = NULL;
    pthread_cond_broadcast(&changed);
  }
  return NULL;
}

/* internal_threading.cpp, initialize and create_forked_callback_threads. */
static void start_thread(void) {
  pthread_mutex_init(&lock, NULL), pthread_cond_init(&changed, NULL);
  pthread_create(&(pthread_t){0}, NULL, run_flushes, NULL);
}

/* flush: switches to the other half, whatever the policy. The lock is held. */
static void flush(struct buffer *buffer, int wait) {
  while (wait && buffer->being_flushed) pthread_cond_wait(&changed, &lock);
  if (buffer->being_flushed) return;
  sim_watermark_flushes += !wait;
  buffer->being_flushed = &buffer->halves[buffer->index++ % 2];
  pthread_cond_broadcast(&changed);
  while (wait && buffer->being_flushed) pthread_cond_wait(&changed, &lock);
}

/* Only the lossless policy allocates the second half. */
int rocprofiler_create_buffer(uint64_t, size_t size, size_t watermark, int policy, OnRecords callback, void *, uint64_t *id) {
  CONFIGURING;
  if (!buffer_count) start_thread(), pthread_atfork(NULL, NULL, start_thread);
  pthread_mutex_lock(&lock);
  struct buffer *buffer = &buffers[*id = buffer_count++];
  *buffer = (struct buffer){.watermark = watermark, .policy = policy, .callback = callback};
  for (int i = 0; i < (policy == LOSSLESS ? 2 : 1); i++) buffer->halves[i] = (struct half){.capacity = size, .headers = malloc(size)};
  return pthread_mutex_unlock(&lock);
}

/* While this is set, a tool's own flushes wait, as if its thread had no CPU. The SDK's flushes go on. */
static volatile int holds_flushes;
void sim_hold_flushes(int hold) { holds_flushes = hold; }

int rocprofiler_flush_buffer(uint64_t id) {
  MAY_FAIL;
  while (holds_flushes) usleep(1000);
  if (fini_status > 0) return ERROR;
  pthread_mutex_lock(&lock);
  flush(&buffers[id], 1);
  return pthread_mutex_unlock(&lock);
}

/* instance::emplace. */
void emplace(uint64_t id, uint32_t kind, const void *record, size_t size) {
  struct buffer *buffer = &buffers[id];
  pthread_mutex_lock(&lock);
  struct half *half = &buffer->halves[buffer->index % 2];
  while (half->used + size > half->capacity && buffer->policy == LOSSLESS) {
    flush(buffer, 1);
    half = &buffer->halves[buffer->index % 2];
  }
  if (half->capacity < size) {
    /* 0.4 throws, and nothing catches it. 1.0 logs, and does not count the record. */
    if (ROCM < 7) fatal("buffer too small");
  } else if (half->used + size > half->capacity) {
    buffer->drop_count++;
  } else {
    rocprofiler_record_header_t *header = half->headers[half->count++] = malloc(sizeof *header + size);
    *header = (rocprofiler_record_header_t){ROCPROFILER_BUFFER_CATEGORY_TRACING, kind, memcpy(header + 1, record, size)};
    if ((half->used += size) >= buffer->watermark) flush(buffer, 0);
  }
  pthread_mutex_unlock(&lock);
}

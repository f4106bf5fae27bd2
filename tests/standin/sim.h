/* What the stand-in CUDA driver and the stand-in CUPTI share. cuda.py mirrors these structs. */
#include <stdint.h>
#include <time.h>

struct work {
  uint32_t kind, device, stream, graph;
  uint64_t node, bytes;
  const char *name;
  /* Unless `exact`, the work starts after its launch and not before `start`. Both are written back. */
  uint64_t start, end, duration;
  uint32_t exact;
};

struct call {
  uint32_t runtime_id, driver_id, status;
  uint64_t parameters[2];
  /* The call does not return before this time. */
  uint64_t until;
  /* For synchronization and event records. */
  uint32_t sync_type, is_event_record, stream, event;
  struct work *works;
  uint32_t work_count, correlation;
};

/* CUPTI sets this when it is loaded. It runs `body` in the middle of the call. */
extern void (*sim_interceptor)(struct call *, void (*body)(struct call *));

static inline uint64_t sim_clock(clockid_t clock) {
  struct timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec * 1000000000ull + time.tv_nsec;
}

/* What the stand-in CUDA driver and the stand-in CUPTI share. cuda.py mirrors these structs. */
#include <pthread.h>
#include <stdint.h>
#include <time.h>

struct work {
  uint32_t kind, device, stream, graph;
  uint64_t node, bytes;
  const char *name;
  /* Unless `exact`, the work starts after its launch and not before `start`. Both are written back. */
  uint64_t start, end, duration;
  uint32_t exact, context;
  /* A node in a branch of a conditional node that this launch does not take. */
  uint32_t is_untaken;
  /* If this is set, the work starts when the one before it in the same launch ends. */
  uint32_t follows_previous;
  /* The GPU that a peer copy goes to. */
  uint32_t destination;
  /* What a fill writes. */
  uint32_t value;
};

struct call {
  uint32_t runtime_id, driver_id, status;
  uint64_t parameters[2];
  /* The call does not return before this time, nor before it has run for so long. */
  uint64_t until, lasts;
  /* The thread has no CPU for this long after it has submitted its work, and before the call returns. */
  uint64_t preempted_for;
  /* For synchronization and event records. */
  uint32_t sync_type, is_event_record, stream, event;
  struct work *works;
  uint32_t work_count, correlation;
  /* The graph that the call launches, and the node that it adds to a capture. */
  uint32_t graph, node;
  uint32_t changes_context, begins_capture;
  /* The block that the call allocates, or frees if its size is negative. */
  uint64_t address;
  int64_t allocated;
};

enum { SIM_HANDLES = 256, SIM_LAUNCH_FAILED = 719 };

extern struct gpu {
  /* By stream. The program's side sets these. */
  uint8_t is_capturing[SIM_HANDLES];
  /* By graph. Launching such a one faults, and every call fails from then on. */
  uint8_t is_spoiled[SIM_HANDLES];
  uint64_t has_faulted, has_had_tool, busy_until, contexts_changing;
  /* No call begins while this is held. */
  pthread_mutex_t gate;
} sim_gpu;

/* Returns the ordinal of the calling thread's GPU. */
int sim_current_device(void);

/* Set while CUPTI is attached. It runs `body` in the middle of the call. */
extern void (*volatile sim_interceptor)(struct call *, void (*body)(struct call *));

static inline uint64_t sim_clock(clockid_t clock) {
  struct timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec * 1000000000ull + time.tv_nsec;
}

static inline void sim_sleep_until(uint64_t time) {
  struct timespec until = {time / 1000000000, time % 1000000000};
  while (clock_nanosleep(CLOCK_BOOTTIME, TIMER_ABSTIME, &until, NULL)) continue;
}

/* A stand-in for librocprofiler-sdk-roctx, after roctx.cpp: it registers its table at its first use. */
#include "tables.h"

static uint64_t call(uint32_t, uint64_t) {
  static uint64_t ranges;
  return __atomic_add_fetch(&ranges, 1, __ATOMIC_RELAXED);
}

static struct roctx_table table = {call};
static void register_roctx(void) { register_table("roctx", &table); }

static uint64_t dispatch(uint32_t operation, uint64_t argument) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, register_roctx);
  return table.call(operation, argument);
}

void roctxMarkA(const char *message) { dispatch(0, (uint64_t)message); }
void roctxRangePushA(const char *message) { dispatch(1, (uint64_t)message); }
void roctxRangePop(void) { dispatch(2, 0); }
uint64_t roctxRangeStartA(const char *message) { return dispatch(3, (uint64_t)message); }
void roctxRangeStop(uint64_t id) { dispatch(4, id); }

/* Preloaded, this adds up the time limits that the main thread's waits ran into, and prints the
 * milliseconds at exit. That is what we cost the program, however busy the machine is. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <linux/futex.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>

extern int gettid(void), getpid(void);
static long (*real_syscall)(long, ...);
static double waited;

static double milliseconds(const struct timespec *time) { return time->tv_sec * 1e3 + time->tv_nsec / 1e6; }

/* Rust's standard library waits through this, with deadlines in the monotonic clock. */
long syscall(long number, long a, long b, long c, long d, long e, long f) {
  struct timespec start;
  clock_gettime(CLOCK_MONOTONIC, &start);
  if (!real_syscall) real_syscall = dlsym(RTLD_NEXT, "syscall");
  long result = real_syscall(number, a, b, c, d, e, f);
  int is_wait = number == SYS_futex && (b & FUTEX_CMD_MASK) == FUTEX_WAIT_BITSET;
  if (is_wait && result < 0 && errno == ETIMEDOUT && gettid() == getpid()) {
    double limit = milliseconds((struct timespec *)d) - milliseconds(&start);
    waited += limit > 0 ? limit : 0;
  }
  return result;
}

__attribute__((destructor)) static void report(void) { printf("%.0f\n", waited); }

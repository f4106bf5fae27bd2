/* A CUDA program that knows nothing of us. It does what its argument says, and aborts if anything
 * about that is disturbed. SIGTERM ends it, once it has done a few more rounds. */
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <errno.h>
#include <malloc.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "../standin/sim.h"

enum { LAUNCH_KERNEL = 211, KERNEL = 10, PAUSE_MS = 20 };

int cuInit(unsigned);
void sim_call(struct call *);

/* Keeps state in vector registers, flags and the red zone. */
static __attribute__((noinline)) double compute(int steps) {
  typedef double wide __attribute__((vector_size(32)));
  volatile long in_red_zone[8] = {1, 2, 3, 4, 5, 6, 7, 8};
  wide sum = {1, 2, 3, 4};
  for (int i = 0; i < steps; i++) sum = sum * 0.999999 + (double)(in_red_zone[i % 8] * (i % 3 ? i : -1));
  return sum[0] + sum[1] + sum[2] + sum[3];
}

static void check_computing(int steps) {
  static __thread double first;
  *(volatile int *)&errno = EDOM;
  volatile int opaque = steps;
  double result = compute(opaque);
  assert(*(volatile int *)&errno == EDOM && (!first || result == first));
  first = result;
}

static void spin(void) { check_computing(1000000); }

static void allocate(void) {
  for (int round = 0; round < 100; round++) {
    char *blocks[64];
    for (int i = 0; i < 64; i++) *(blocks[i] = malloc(2000 + 100 * i)) = i;
    check_computing(100);
    for (int i = 0; i < 64; i++) {
      assert(*(volatile char *)blocks[i] == i);
      free(blocks[i]);
    }
  }
}

static void load(void) {
  for (int round = 0; round < 10; round++) {
    void *library = dlopen("libm.so.6", RTLD_NOW);
    assert(library && dlsym(library, "cos") && !dlclose(library));
    check_computing(10000);
  }
}

/* The kernel takes up each of these waits in another way. None may fail, or end early. */
static void check_waiting(int kind) {
  uint64_t end = sim_clock(CLOCK_MONOTONIC) + PAUSE_MS * 1000000;
  struct timespec pause = {0, PAUSE_MS * 1000000};
  struct epoll_event event;
  static int poller;
  poller = poller ? poller : epoll_create1(0);
  if (kind == 0) assert(nanosleep(&pause, NULL) == 0);
  if (kind == 1) assert(pselect(0, NULL, NULL, NULL, &pause, NULL) == 0);
  if (kind == 2) assert(epoll_wait(poller, &event, 1, PAUSE_MS) == 0);
  assert(sim_clock(CLOCK_MONOTONIC) >= end);
}

static void sleep_(void) { check_waiting(0); }
static void select_(void) { check_waiting(1); }
static void epoll(void) { check_waiting(2); }

static void *allocate_for_ever(void *) {
  for (;;) allocate();
  return NULL;
}

/* Never leaves the C library's wait for a lock. */
static void deadlock(void) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  for (;;) pthread_mutex_lock(&lock);
}

/* Repeats `work_in_handler`, if there is any, until SIGTERM comes. */
static void (*work_in_handler)(void);
static void handler(int) {
  if (!work_in_handler) return;
  puts("in the handler"), fflush(stdout);
  sigset_t pending;
  do work_in_handler(), sigpending(&pending);
  while (!sigismember(&pending, SIGTERM));
}

/* Enters the handler in the first round only. */
static void handle_once(void (*work)(void)) {
  if (work_in_handler) return;
  work_in_handler = work;
  raise(SIGUSR1);
}

static void spin_in_handler(void) { handle_once(spin); }
static void sleep_in_handler(void) { handle_once(sleep_); }
static void sleep_after_handler(void) { raise(SIGUSR1), sleep_(); }

int main(int, char **arguments) {
  struct { const char *name; void (*body)(void); } *mode, modes[] = {
      {"sleep", sleep_}, {"select", select_}, {"epoll", epoll}, {"spin", spin},
      {"allocate", allocate}, {"load", load}, {"deadlock", deadlock},
      {"spin_in_handler", spin_in_handler}, {"sleep_in_handler", sleep_in_handler},
      {"sleep_after_handler", sleep_after_handler}};
  for (mode = modes; strcmp(mode->name, arguments[1]);) mode++;
  signal(SIGUSR1, handler);
  sigset_t blocked, now;
  sigemptyset(&blocked), sigaddset(&blocked, SIGTERM), sigprocmask(SIG_SETMASK, &blocked, NULL);
  /* If the allocator gave memory back, `allocate` would spend its time on page faults. Where those
   * are slow, it would run its own code too seldom for a search to find a safe point there. */
  mallopt(M_TRIM_THRESHOLD, 16 << 20);
  /* With a second thread, the allocator uses its locks. */
  pthread_t other;
  if (mode->body == allocate) pthread_create(&other, NULL, allocate_for_ever, NULL);
  cuInit(0);
  puts("ready"), fflush(stdout);
  for (int left = 3; left; left -= sigismember(&now, SIGTERM)) {
    mode->body();
    struct work kernel = {.kind = KERNEL, .stream = 7, .name = mode->name, .duration = 1000};
    sim_call(&(struct call){.runtime_id = LAUNCH_KERNEL, .works = &kernel, .work_count = 1});
    sigprocmask(SIG_SETMASK, NULL, &now);
    assert(sigismember(&now, SIGTERM) && !sigismember(&now, SIGINT));
    sigpending(&now);
  }
  puts("undisturbed");
}

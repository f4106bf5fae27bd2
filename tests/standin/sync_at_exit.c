/* An exit handler that waits for the GPU, as the destructors of CUDA programs do. */
#include <stdio.h>
#include <stdlib.h>

#include "sim.h"

extern struct { uint64_t subscribed, kinds, finalized; } sim_state;
void sim_call(struct call *call);

static struct call synchronize = {.lasts = 3000000};

static void handler(void) {
  for (int time = 0; time < 100; time++) sim_call(&synchronize);
  printf("subscribed %lu, finalized %lu\n", sim_state.subscribed, sim_state.finalized);
}

void sync_at_exit(uint32_t id) { synchronize.runtime_id = id, atexit(handler); }

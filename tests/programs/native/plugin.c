/* A library that is loaded late. Builds with another FUNCTION have the same code at the same offsets. */
#include <stdint.h>
#include <stdlib.h>

int cudaLaunchKernel(const char *name, uint64_t nanos);

static __attribute__((noipa)) void FUNCTION(void) {
  if (cudaLaunchKernel("plugin", 1000)) abort();
}

void run(void) {
  FUNCTION();
  asm("");
}

// A solver that leaks a buffer in each step. Its arguments are the number of steps and the buffer's size in MiB.
// If there is a third, it aborts when a call fails.
#include <unistd.h>

#include <cstdint>
#include <cstdlib>

extern "C" int cudaLaunchKernel(const char *name, uint64_t nanos);
extern "C" int cudaDeviceSynchronize();
extern "C" int cudaMalloc(void **pointer, uint64_t bytes);
extern "C" int cudaFree(void *pointer);

#define SEPARATE __attribute__((noipa))
#define CHECK(call) if (call) aborts ? abort() : exit(3)

bool aborts;

SEPARATE void smooth() {
  void *scratch;
  CHECK(cudaMalloc(&scratch, 100 << 20));  // the buffer that is freed
  CHECK(cudaLaunchKernel("smooth", 1000000));
  CHECK(cudaFree(scratch));
}

SEPARATE void exchange_halos(uint64_t bytes) {
  void *halo;
  CHECK(cudaMalloc(&halo, bytes));  // the leak
  CHECK(cudaLaunchKernel("pack", 1000000));
  CHECK(cudaDeviceSynchronize());
}

int main(int count, char **arguments) {
  aborts = count > 3;
  for (int left = atoi(arguments[1]); left; left--) {
    smooth();
    exchange_halos(atoll(arguments[2]) << 20);
  }
}

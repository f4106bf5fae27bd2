// A solver with a stray synchronization, in the shape that nvcc gives a program. Its argument is the number of steps.
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <functional>

extern "C" int cudaLaunchKernel(const char *name, uint64_t nanos);
extern "C" int cudaDeviceSynchronize();

#define SEPARATE __attribute__((noipa))
#define CHECK(call) if (call) abort()

SEPARATE void __device_stub__Z5relaxi(int) { CHECK(cudaLaunchKernel("relax", 300000)); }
SEPARATE void relax(int sweep) { __device_stub__Z5relaxi(sweep); asm(""); }

SEPARATE void check_errors() {
  CHECK(cudaDeviceSynchronize());  // the stray synchronization
}

namespace grid {
template <typename Number>
__attribute__((always_inline)) inline void smooth(Number) {
  CHECK(cudaLaunchKernel("smooth", 100000));  // the inlined launch
}

SEPARATE void step() {
  relax(0);  // the launch through a stub
  check_errors();
  usleep(100);
  smooth(1.0f);  // the call that is inlined
}
}  // namespace grid

int main(int, char **arguments) {
  std::function<void()> step = grid::step;
  CHECK(cudaLaunchKernel("start", 1000));
  puts("ready"), fflush(stdout);
  for (int left = atoi(arguments[1]); left; left--) step();
}

// An ordinary SYCL program. It does one round of work, and another for each line of input.
// It has no kernel, so any C++ compiler will do.
#include <cstdio>
#include <sycl/detail/core.hpp>
#include <sycl/properties/queue_properties.hpp>
#include <sycl/usm.hpp>

int main() {
  sycl::queue queue{sycl::gpu_selector_v, sycl::property::queue::in_order{}};
  void *memory = sycl::malloc_device(256, queue);
  char host[256] = {};
  do {
    queue.memset(memory, 1, 128).wait();
    queue.memcpy(memory, host, 256);
    queue.memcpy(host, memory, 64);
    queue.wait();
    puts("ready"), fflush(stdout);
  } while (getchar() == '\n');
  sycl::free(memory, queue);
  return 7;
}

// `waits stuck` waits for one kernel of a few seconds, and `waits healthy` for many short ones in turn.
#include <cstdio>
#include <cstring>

__global__ void spin(long long cycles) {
  for (long long start = clock64(); clock64() - start < cycles;) {}
}

int main(int, char** argv) {
  const int kernels = std::strcmp(argv[1], "stuck") ? 60 : 1;
  spin<<<1, 1>>>(1);
  std::puts("here");
  std::fflush(stdout);
  for (int done = 0; done < kernels; done++) {
    spin<<<1, 1>>>(9'000'000'000 / kernels);
    cudaDeviceSynchronize();
  }
  return cudaGetLastError();
}

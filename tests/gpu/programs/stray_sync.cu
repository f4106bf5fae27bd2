// A loop whose error check waits for the GPU in every round, so that the GPU then waits for the host.
#include <chrono>
#include <cstdlib>

constexpr int CELLS = 1 << 22;

__global__ void decay(float* cells) { cells[blockIdx.x * blockDim.x + threadIdx.x] *= 0.5f; }

__attribute__((noinline)) void verify() {
  cudaError_t status = cudaDeviceSynchronize();  // planted
  if (status != cudaSuccess) abort();
}

__attribute__((noinline)) void advance(float* cells) {
  for (int sweep = 0; sweep < 8; sweep++) decay<<<CELLS / 256, 256>>>(cells);
  verify();
  auto until = std::chrono::steady_clock::now() + std::chrono::microseconds(30);
  while (std::chrono::steady_clock::now() < until) continue;
}

int main() {
  float* cells;
  if (cudaMalloc(&cells, CELLS * sizeof(float)) != cudaSuccess) return 1;
  for (int round = 0; round < 2000; round++) advance(cells);
}

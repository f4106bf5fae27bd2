// A solver that forgets to free a buffer in each round. Its argument is the buffer's size in MiB.
#include <cstdlib>

constexpr int CELLS = 1 << 24;

__global__ void decay(float* cells) { cells[blockIdx.x * blockDim.x + threadIdx.x] *= 0.5f; }
__global__ void pack(float* halo, const float* cells) { halo[threadIdx.x] = cells[threadIdx.x]; }

__attribute__((noinline)) void smooth(float* cells) {
  float* scratch;
  if (cudaMallocAsync(&scratch, CELLS * sizeof(float), 0) != cudaSuccess) exit(3);
  for (int sweep = 0; sweep < 8; sweep++) decay<<<CELLS / 256, 256>>>(cells);
  cudaFreeAsync(scratch, 0);
}

__attribute__((noinline)) void exchange_halos(const float* cells, size_t bytes) {
  float* halo;
  if (cudaMalloc(&halo, bytes) != cudaSuccess) exit(3);  // planted
  pack<<<1, 256>>>(halo, cells);
  cudaDeviceSynchronize();
}

int main(int, char** arguments) {
  float* cells;
  if (cudaMalloc(&cells, CELLS * sizeof(float)) != cudaSuccess) return 1;
  for (int round = 0; round < 200; round++) {
    smooth(cells);
    exchange_halos(cells, size_t(atoi(arguments[1])) << 20);
  }
}

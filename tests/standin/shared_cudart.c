/* A stand-in for libcudart.so, with as much as PyTorch's real allocator asks of it. */
#include <cuda_runtime_api.h>

int cuInit(unsigned), cuMemGetInfo_v2(size_t *, size_t *), sim_malloc(void **, size_t), sim_free(void *);

cudaError_t cudaMalloc(void **pointer, size_t bytes) { return sim_malloc(pointer, bytes); }
cudaError_t cudaFree(void *pointer) { return sim_free(pointer); }
cudaError_t cudaMemGetInfo(size_t *free, size_t *total) { return cuMemGetInfo_v2(free, total); }

cudaError_t cudaGetDeviceCount(int *count) { return *count = 1, cuInit(0); }
cudaError_t cudaGetDevice(int *device) { return *device = 0; }
cudaError_t cudaSetDevice(int device) { return device; }
cudaError_t cudaDriverGetVersion(int *version) { return *version = 13000, 0; }
cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
  return *properties = (struct cudaDeviceProp){.totalGlobalMem = 80ull << 30, .pciBusID = 1}, device;
}
cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { return *least = 0, *greatest = -5, 0; }
cudaError_t cudaGetLastError(void) { return 0; }
const char *cudaGetErrorString(cudaError_t) { return "an error of the stand-in"; }
cudaError_t cudaStreamIsCapturing(cudaStream_t, enum cudaStreamCaptureStatus *status) { return *status = 0, 0; }
cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *) { return 0; }

/* The allocator insists on finding functions of the driver that matter only for expandable segments. */
static int do_nothing(void) { return 0; }
cudaError_t cudaGetDriverEntryPointByVersion(const char *, void **function, unsigned, unsigned long long,
                                             enum cudaDriverEntryPointQueryResult *result) {
  return *function = do_nothing, *result = cudaDriverEntryPointSuccess, 0;
}

// The program behind the exports in this folder.
#include <cuda_runtime.h>
#include <nvtx3/nvToolsExt.h>
#include <nvtx3/nvToolsExtCudaRt.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

__global__ void spin(long cycles) {
  long began = clock64();
  while (clock64() - began < cycles) {}
}
__global__ void scale(float* x) { x[threadIdx.x] *= 2; }
__global__ void shift(float* x) { x[threadIdx.x] += 1; }

int main() {
  float *x, *host = (float*)calloc(1024, 4);
  cudaMalloc(&x, 4096);
  cudaStream_t main, side;
  cudaStreamCreateWithFlags(&main, cudaStreamNonBlocking);
  cudaStreamCreateWithFlags(&side, cudaStreamNonBlocking);
  cudaEvent_t spun;
  cudaEventCreateWithFlags(&spun, cudaEventDisableTiming);
  nvtxNameOsThreadA(gettid(), "launcher");
  nvtxNameCudaStreamA(side, "side");
  auto domain = nvtxDomainCreateA("library");

  cudaGraph_t graph;
  cudaGraphExec_t replay;
  cudaStreamBeginCapture(main, cudaStreamCaptureModeGlobal);
  nvtxRangePushA("captured");
  cudaMemsetAsync(x, 0, 4096, main);
  scale<<<1, 32, 0, main>>>(x);
  shift<<<2, 32, 0, main>>>(x);
  nvtxRangePop();
  cudaStreamEndCapture(main, &graph);
  cudaGraphInstantiate(&replay, graph, 0);

  for (int step = 0; step < 3; step++) {
    nvtxRangePushA("step");
    auto load = nvtxRangeStartA("load");
    cudaMemcpyAsync(x, host, 4096, cudaMemcpyHostToDevice, main);
    nvtxRangeEnd(load);
    nvtxMarkA("loaded");

    nvtxEventAttributes_t slow = {};
    slow.version = NVTX_VERSION;
    slow.size = NVTX_EVENT_ATTRIB_STRUCT_SIZE;
    slow.messageType = NVTX_MESSAGE_TYPE_REGISTERED;
    slow.message.registered = nvtxDomainRegisterStringA(domain, "slow");
    slow.payloadType = NVTX_PAYLOAD_TYPE_INT64;
    slow.payload.llValue = step;
    nvtxDomainRangePushEx(domain, &slow);
    spin<<<1, 1, 0, side>>>(2000000);
    nvtxDomainRangePop(domain);

    cudaEventRecord(spun, side);
    cudaStreamWaitEvent(main, spun);
    scale<<<1, 64, 0, main>>>(x);
    cudaGraphLaunch(replay, main);
    if (step == 0) cudaEventSynchronize(spun);
    if (step == 1) cudaStreamSynchronize(main);
    cudaDeviceSynchronize();
    nvtxRangePop();
  }
  nvtxRangePushA("never ends");
  cudaFree(x);
  puts(cudaGetErrorName(cudaGetLastError()));
}

// Small CUDA programs with known traces: `scenes NAME [in-child]`.
#include <cuda.h>
#include <cuda_runtime.h>
#include <nvtx3/nvToolsExtCudaRt.h>
#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <iostream>
#include <map>
#include <string>
#include <thread>
#include <vector>

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

__device__ void spin(long micros) {
  long start, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
  do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  while (now - start < micros * 1000);
}

#define KERNEL(name) extern "C" __global__ void name(long micros) { spin(micros); }
KERNEL(a) KERNEL(b) KERNEL(c) KERNEL(d)
extern "C" __global__ void add(unsigned long long* sum) { atomicAdd(sum, 1); }
extern "C" __global__ void fault(int* nowhere) { *nowhere = 1; }
extern "C" __global__ void early(long micros) {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
  spin(micros);
}
extern "C" __global__ void pass(cudaGraphConditionalHandle again) {
  static int passes;
  cudaGraphSetConditional(again, ++passes < 5);
}

cudaStream_t one, two;
cudaEvent_t event;

cudaStream_t stream() {
  cudaStream_t made;
  cudaStreamCreateWithFlags(&made, cudaStreamNonBlocking);
  return made;
}

// Makes `to` wait for all that is in `from`.
void order(cudaStream_t from, cudaStream_t to) {
  cudaEventRecord(event, from);
  cudaStreamWaitEvent(to, event);
}

template <typename Body>
cudaGraphExec_t capture(Body body) {
  cudaGraph_t graph;
  cudaGraphExec_t replay;
  cudaStreamBeginCapture(one, cudaStreamCaptureModeRelaxed);
  body();
  cudaStreamEndCapture(one, &graph);
  cudaGraphInstantiate(&replay, graph);
  return replay;
}

void busy(Clock::duration length) {
  for (auto end = Clock::now() + length; Clock::now() < end;) continue;
}

void waits() {
  a<<<1, 1, 0, one>>>(2000);
  order(one, two);
  b<<<1, 1, 0, two>>>(2000);
  order(two, one);
  c<<<1, 1, 0, one>>>(2000);
  cudaEventSynchronize(event);
  cudaStreamSynchronize(one);
  d<<<1, 1, 0, two>>>(2000);
}

void graph() {
  auto replay = capture([] {
    for (int step = 0; step < 40; step++) {
      order(one, two);
      nvtxRangePushA("left"), a<<<1, 1, 0, one>>>(20), nvtxRangePop();
      nvtxRangePushA("right"), b<<<1, 1, 0, two>>>(20), nvtxRangePop();
      order(two, one);
    }
  });
  for (int time = 0; time < 3; time++) cudaGraphLaunch(replay, one);
}

// One thread works for real while two others spend a second launching into a capture.
void beside_capture() {
  auto slowly = [] {
    for (int node = 0; node < 5; node++) c<<<1, 1, 0, one>>>(1), std::this_thread::sleep_for(100ms);
  };
  capture([&] {
    slowly(), std::thread(slowly).join();
    std::thread([own = stream()] {
      a<<<1, 1, 0, own>>>(200'000), order(own, two), b<<<1, 1, 0, two>>>(100), cudaStreamSynchronize(two);
    }).join();
  });
}

void green() {
  CUdevResource all, parts[2];
  CUgreenCtx contexts[2];
  CUstream streams[2];
  unsigned count = 2;
  cuDeviceGetDevResource(0, &all, CU_DEV_RESOURCE_TYPE_SM);
  cuDevSmResourceSplitByCount(parts, &count, &all, nullptr, 0, 16);
  for (int index : {0, 1}) {
    CUdevResourceDesc description;
    cuDevResourceGenerateDesc(&description, &parts[index], 1);
    cuGreenCtxCreate(&contexts[index], description, 0, CU_GREEN_CTX_DEFAULT_STREAM);
    cuGreenCtxStreamCreate(&streams[index], contexts[index], CU_STREAM_NON_BLOCKING, 0);
  }
  a<<<1, 1, 0, streams[0]>>>(20'000);
  cuGreenCtxRecordEvent(contexts[0], event), cuGreenCtxWaitEvent(contexts[1], event);
  b<<<1, 1, 0, streams[1]>>>(2000);
  CUcontext second;
  cuCtxFromGreenCtx(&second, contexts[1]), cuCtxSynchronize_v2(second);
}

void loop() {
  cudaGraph_t graph;
  cudaGraphExec_t replay;
  cudaGraphNode_t node;
  cudaGraphCreate(&graph, 0);
  cudaGraphNodeParams parameters = {cudaGraphNodeTypeConditional};
  parameters.conditional = {0, cudaGraphCondTypeWhile, 1};
  cudaGraphConditionalHandleCreate(&parameters.conditional.handle, graph, 1, cudaGraphCondAssignDefault);
#if CUDART_VERSION >= 13000
  cudaGraphAddNode(&node, graph, nullptr, nullptr, 0, &parameters);
#else
  cudaGraphAddNode(&node, graph, nullptr, 0, &parameters);
#endif
  cudaStreamBeginCaptureToGraph(one, parameters.conditional.phGraph_out[0], nullptr, nullptr, 0, cudaStreamCaptureModeRelaxed);
  pass<<<1, 1, 0, one>>>(parameters.conditional.handle);
  cudaStreamEndCapture(one, nullptr);
  cudaGraphInstantiate(&replay, graph);
  cudaGraphLaunch(replay, one);
}

void overlap() {
  cudaLaunchAttribute attribute = {cudaLaunchAttributeProgrammaticStreamSerialization};
  attribute.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config = {1, 1, 0, one, &attribute, 1};
  for (long micros : {1000, 2000, 3000}) cudaLaunchKernelEx(&config, early, micros);
}

void ranges() {
  void* memory;
  nvtxNameCudaStreamA(one, "compute");
  nvtxRangePushA("outer");
  cudaMalloc(&memory, 64 << 20);
  a<<<1, 1, 0, one>>>(100);
  nvtxRangePushA("inner"), b<<<1, 1, 0, one>>>(100), nvtxRangePop();
  nvtxRangePop();
  cudaFree(memory);
}

// Four stalls of 300 ms, each with another cause.
void stalls() {
  auto tick = [] { a<<<1, 1, 0, one>>>(10), cudaStreamSynchronize(one); };
  tick(), std::this_thread::sleep_for(300ms);
  tick(), busy(300ms);
  tick();
  cudaLaunchHostFunc(one, [](void*) { std::this_thread::sleep_for(300ms); }, nullptr);
  order(one, two);
  b<<<1, 1, 0, two>>>(10), cudaStreamSynchronize(two);

  cpu_set_t core = {};
  CPU_SET(sched_getcpu(), &core);
  sched_setaffinity(0, sizeof core, &core);
  std::atomic<bool> done = false;
  std::thread hog([&] { busy(300ms), done = true; });
  sched_param none = {};
  sched_setscheduler(0, SCHED_IDLE, &none);
  while (!done) sched_yield();
  hog.join(), tick();
}

// Eight launching threads and a replaying graph, until standard input ends. Checks every result.
// Answers each count on standard input once that many kernels have been launched.
void threads() {
  unsigned long long *sum, found;
  std::atomic<unsigned long long> expected = 0;
  std::atomic<bool> stop = false;
  cudaMalloc(&sum, sizeof found), cudaMemset(sum, 0, sizeof found), cudaDeviceSynchronize();
  auto replay = capture([&] { for (int node = 0; node < 20; node++) add<<<1, 1, 0, one>>>(sum); });
  std::vector<std::thread> all;
  for (int index = 0; index < 9; index++)
    all.emplace_back([&, index, own = stream()] {
      for (; !stop; expected += 20, cudaStreamSynchronize(own), std::this_thread::sleep_for(2ms)) {
        if (index == 0) cudaGraphLaunch(replay, own);
        else for (int launch = 0; launch < 20; launch++) add<<<1, 1, 0, own>>>(sum);
      }
    });
  std::cout << "ready" << std::endl;
  for (unsigned long long count; std::cin >> count; std::cout << "done" << std::endl)
    while (expected < count) std::this_thread::sleep_for(10ms);
  stop = true;
  for (auto& thread : all) thread.join();
  cudaMemcpy(&found, sum, sizeof found, cudaMemcpyDeviceToHost);
  if (found != expected) std::cerr << found << " of " << expected << ": " << cudaGetErrorName(cudaGetLastError()) << std::endl, exit(3);
}

// Fifty kernels for each line of standard input.
void batches() {
  std::cout << "ready" << std::endl;
  for (std::string line; std::getline(std::cin, line); std::cout << "done" << std::endl) {
    nvtxRangePop(), nvtxRangePushA("until the next batch");
    for (int launch = 0; launch < 50; launch++) a<<<1, 1, 0, one>>>(1);
    cudaStreamSynchronize(one);
  }
}

// For each count on standard input, that many threads in turn, each with a stream and a range of its own.
void churn() {
  std::cout << "ready" << std::endl;
  for (int count, made = 0; std::cin >> count; std::cout << "done" << std::endl)
    for (; count > 0; count--)
      std::thread([name = "range " + std::to_string(made++)] {
        auto own = stream();
        nvtxRangePushA(name.c_str()), a<<<1, 1, 0, own>>>(1), nvtxRangePop();
        cudaStreamSynchronize(own), cudaStreamDestroy(own);
      }).join();
}

void unfinished() {
  a<<<1, 1, 0, one>>>(4'000'000);
  for (int launch = 0; launch < 1000; launch++) b<<<1, 1, 0, two>>>(1);
  cudaStreamSynchronize(two), std::this_thread::sleep_for(1s), exit(7);
}

// Launches for a second and a half, says when it ends, and ends by `signal`, or by _exit.
void die(int signal) {
  for (auto end = Clock::now() + 1500ms; Clock::now() < end; cudaStreamSynchronize(one)) a<<<1, 1, 0, one>>>(500);
  timespec now;
  clock_gettime(CLOCK_BOOTTIME, &now);
  std::cout << now.tv_sec * 1'000'000'000 + now.tv_nsec << std::endl;
  signal ? void(raise(signal)) : _exit(7);
}

void forks() {
  std::thread load([] { for (int launch = 0; launch < 100'000; launch++) b<<<1, 1, 0, two>>>(0); });
  for (int child = 0; child < 100; child++) fork() ? void(wait(nullptr)) : _exit(0);
  load.join();
}

void list_descriptors_after_exec() {
  waits(), cudaDeviceSynchronize(), std::this_thread::sleep_for(1s);
  execlp("ls", "ls", "/proc/self/fd", nullptr);
}

// Returns in the child alone. The parent names it, and waits for it.
void become_child() {
  int status;
  if (fork()) std::cout << wait(&status) << std::endl, exit(status != 0);
}

int main(int count, char** argv) {
  nvtxRangePushA("before CUDA"), nvtxRangePop(), nvtxRangePop();
  if (count > 2) become_child();
  one = stream(), two = stream();
  cudaEventCreateWithFlags(&event, cudaEventDisableTiming);
  // Loading a kernel at its first launch would wait for those that are running.
  cudaFuncAttributes attributes;
  for (auto kernel : {a, b, c, d, early}) cudaFuncGetAttributes(&attributes, kernel);

  std::map<std::string, void (*)()> scenes = {
      {"waits", waits}, {"graph", graph}, {"loop", loop}, {"overlap", overlap}, {"ranges", ranges},
      {"stalls", stalls}, {"churn", churn}, {"beside-capture", beside_capture}, {"green", green},
      {"exec", list_descriptors_after_exec},
      {"threads", threads}, {"batches", batches}, {"unfinished", unfinished}, {"forks", forks},
      {"fault", [] { a<<<1, 1, 0, one>>>(100), fault<<<1, 1, 0, one>>>(nullptr); }}};
  scenes.count(argv[1]) ? scenes[argv[1]]() : die(atoi(argv[1]));
  return cudaDeviceSynchronize() != cudaSuccess;
}

// CUDA programs that work in rounds until standard input ends: `rounds SCENE [NODES]`.
// Every status and every result is checked, and the first wrong one ends the program.
//
// A number on standard input is answered once each thread has made that many more rounds, with
// the program's resident KiB and the KiB in use on the GPU.
#include <cuda.h>
#include <cuda_runtime.h>
#include <execinfo.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <deque>
#include <fstream>
#include <functional>
#include <iostream>
#include <map>
#include <string>
#include <thread>
#include <utility>
#include <vector>

using namespace std::chrono_literals;
using Value = unsigned long long;

void fail(const char* what, long number) {
  std::cerr << what << " gave " << number << std::endl;
  _exit(3);
}

void on_crash(int number) {
  void* frames[32];
  backtrace_symbols_fd(frames, backtrace(frames, 32), STDERR_FILENO);
  fail("a signal", number);
}

#define CHECK(call) \
  if (int status = call) fail(#call, status)

// The result depends on every step, and on their order.
__host__ __device__ Value mix(Value value, int step) { return value * 6364136223846793005ull + step + 1; }
extern "C" __global__ void advance(Value* value, int step) { *value = mix(*value, step); }

extern "C" __global__ void spin(volatile Value* stop, long micros) {
  long start, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
  do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  while (!*stop && now - start < micros * 1000);
}

struct Graph {
  cudaGraphExec_t replay;
  int steps;
};

// A stream, with a value on the GPU and what that should be.
struct Lane {
  cudaStream_t stream;
  Value *value, *zero, *found, expected = 0;

  explicit Lane(cudaStream_t given = nullptr) : stream(given) {
    if (!given) CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    CHECK(cudaMalloc(&value, 2 * sizeof(Value)));
    CHECK(cudaMallocHost(&found, sizeof(Value)));
    CHECK(cudaMemsetAsync(value, 0, 2 * sizeof(Value), stream));
    zero = value + 1;
  }

  void enqueue(int step) {
    advance<<<1, 1, 0, stream>>>(value, step);
    CHECK(cudaGetLastError());
  }

  void expect(int steps) {
    for (int step = 0; step < steps; step++) expected = mix(expected, step);
  }

  void launch(int steps) {
    for (int step = 0; step < steps; step++) enqueue(step);
    expect(steps);
  }

  Graph capture(int steps, std::function<void()> between = [] {}) {
    cudaGraph_t graph;
    Graph made = {nullptr, steps};
    CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
    for (int step = 0; step < steps; step++) enqueue(step), between();
    CHECK(cudaStreamEndCapture(stream, &graph));
    CHECK(cudaGraphInstantiate(&made.replay, graph));
    CHECK(cudaGraphDestroy(graph));
    return made;
  }

  void replay(Graph graph) {
    CHECK(cudaGraphLaunch(graph.replay, stream));
    expect(graph.steps);
  }

  void verify() {
    CHECK(cudaMemcpyAsync(found, value, sizeof(Value), cudaMemcpyDeviceToHost, stream));
    CHECK(cudaStreamSynchronize(stream));
    if (*found != expected) fail("the computation", *found);
  }
};

std::atomic<bool> is_over, is_paced;
std::atomic<long> allowed;
// The size of the graphs that are replayed. A small one is not sampled.
int nodes = 20;

struct Worker {
  std::atomic<long> rounds = 0;

  // Ends a round, and says whether to make another.
  bool next() {
    rounds++;
    while (is_paced && rounds >= allowed && !is_over) std::this_thread::sleep_for(1ms);
    return !is_over;
  }
};

// Graphs of all ages: one made in an earlier session is the likeliest to be spoiled.
void replay(Worker& worker) {
  Lane lane;
  std::deque<Graph> graphs;
  do {
    if (worker.rounds % 50 == 0) graphs.push_back(lane.capture(nodes));
    if (graphs.size() > 8) {
      CHECK(cudaGraphExecDestroy(graphs.front().replay));
      graphs.pop_front();
    }
    for (int time = 0; time < 3; time++) lane.replay(graphs[rand() % graphs.size()]);
    lane.verify(), std::this_thread::sleep_for(200us);
  } while (worker.next());
}

// Launches a graph that has a fill through the driver, into the thread's own default stream.
void replay_by_driver(Worker& worker) {
  Lane lane(cudaStreamPerThread);
  bool has_fill = false;
  Graph graph = lane.capture(nodes, [&] {
    if (!std::exchange(has_fill, true)) CHECK(cudaMemsetAsync(lane.zero, 0, sizeof(Value), lane.stream));
  });
  do {
    CHECK(cuGraphLaunch(graph.replay, lane.stream));
    lane.expect(graph.steps), lane.verify(), std::this_thread::sleep_for(200us);
  } while (worker.next());
}

void launch(Worker& worker) {
  Lane lane;
  do lane.launch(20), lane.verify(), std::this_thread::sleep_for(rand() % 30 * 1ms);
  while (worker.next());
}

// Nearly always in a copy or a fill. Those of pageable memory wait for the GPU.
void transfer(Worker& worker) {
  Lane lane;
  Value pageable;
  do {
    lane.launch(1);
    CHECK(cudaMemsetAsync(lane.zero, 0, sizeof(Value), lane.stream));
    CHECK(cudaMemcpyAsync(&pageable, lane.zero, sizeof(Value), cudaMemcpyDeviceToHost, lane.stream));
    lane.launch(1);
    CHECK(cudaMemcpyAsync(lane.zero, &pageable, sizeof(Value), cudaMemcpyHostToDevice, lane.stream));
    lane.launch(1), lane.verify();
  } while (worker.next());
}

// Nearly always in a capture, during which it waits for another stream.
void capture(Worker& worker) {
  Lane lane, other;
  do {
    Graph graph = lane.capture(10, [&] { other.launch(1), other.verify(), std::this_thread::sleep_for(1ms); });
    lane.replay(graph), lane.verify();
    CHECK(cudaGraphExecDestroy(graph.replay));
  } while (worker.next());
}

// Makes and destroys graphs without a pause. CUPTI reads its table of callbacks in those calls.
void make_graphs(Worker& worker) {
  Lane lane;
  do CHECK(cudaGraphExecDestroy(lane.capture(4).replay));
  while (worker.next());
}

void work_briefly(Worker& worker, Lane lane) {
  for (int round = 0; round < 8 && !is_over; round++)
    lane.launch(20), lane.verify(), worker.next(), std::this_thread::sleep_for(10ms);
}

void reset(Worker& worker) {
  while (!is_over) {
    work_briefly(worker, Lane());
    CHECK(cudaDeviceReset());
  }
}

void reset_with_graphs(Worker& worker) {
  while (!is_over) {
    Lane lane;
    Graph graph = lane.capture(nodes);
    for (int time = 0; time < 3; time++) lane.replay(graph);
    work_briefly(worker, lane);
    CHECK(cudaDeviceReset());
  }
}

void new_contexts(Worker& worker) {
  for (CUcontext context; !is_over;) {
    CHECK(cuCtxCreate(&context, nullptr, 0, 0));
    work_briefly(worker, Lane());
    CHECK(cuCtxDestroy(context));
  }
}

void new_green_contexts(Worker& worker) {
  CUdevResource all, part;
  CUdevResourceDesc description;
  unsigned parts = 1;
  CHECK(cuDeviceGetDevResource(0, &all, CU_DEV_RESOURCE_TYPE_SM));
  CHECK(cuDevSmResourceSplitByCount(&part, &parts, &all, nullptr, 0, 16));
  CHECK(cuDevResourceGenerateDesc(&description, &part, 1));
  for (CUgreenCtx green; !is_over;) {
    CUstream stream;
    CHECK(cuGreenCtxCreate(&green, description, 0, CU_GREEN_CTX_DEFAULT_STREAM));
    CHECK(cuGreenCtxStreamCreate(&stream, green, CU_STREAM_NON_BLOCKING, 0));
    work_briefly(worker, Lane(stream));
    CHECK(cuStreamDestroy(stream));
    CHECK(cuGreenCtxDestroy(green));
  }
}

// Works beside a kernel that runs until the end, or for eight seconds.
void persistent(Worker& worker, bool with_graph = false) {
  Lane lane, host;
  lane.launch(1), lane.verify();
  std::function<void()> step = [&] { lane.launch(1); };
  if (with_graph) (step = [&, graph = lane.capture(nodes)] { lane.replay(graph); })(), lane.verify();
  spin<<<1, 1, 0, host.stream>>>(host.zero, 8'000'000);
  do step(), lane.verify(), std::this_thread::sleep_for(5ms);
  while (worker.next());
  if (cudaStreamQuery(host.stream) != cudaErrorNotReady) fail("waiting for the persistent kernel", 0);
  CHECK(cudaMemsetAsync(host.zero, 1, sizeof(Value), lane.stream));
  CHECK(cudaDeviceSynchronize());
}

// Launches that kernel only in the first round that is asked for.
void persistent_later(Worker& worker) {
  Lane lane;
  lane.launch(1), lane.verify();
  is_paced = true, worker.next(), is_paced = false;
  persistent(worker);
}

// The storms make 10,000 kernels a round, and only the rounds that are asked for.
void storm(Worker& worker, int replays, int launches) {
  Lane lane;
  Graph graph = replays ? lane.capture((100 - launches) * 100 / replays) : Graph();
  for (is_paced = true; worker.next(); lane.verify()) {
    for (int time = 0; time < replays; time++) lane.replay(graph), lane.launch(launches * 100 / replays);
    if (!replays) lane.launch(10'000);
  }
}

// Makes its graph only after fifty rounds.
void storm_later(Worker& worker) {
  Lane lane;
  for (is_paced = true; worker.next() && worker.rounds <= 50; lane.verify()) lane.launch(1);
  storm(worker, 20, 20);
}

void answer(std::deque<Worker>& workers, long rounds, bool with_gpu_memory) {
  std::vector<long> targets;
  for (auto& worker : workers) targets.push_back(worker.rounds + rounds);
  allowed = targets[0];
  for (size_t index = 0; index < workers.size(); index++)
    while (workers[index].rounds < targets[index]) std::this_thread::sleep_for(1ms);
  size_t pages, free = 0, total = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  if (with_gpu_memory) CHECK(cudaMemGetInfo(&free, &total));
  std::cout << pages * 4 << ' ' << (total - free) / 1024 << std::endl;
}

int main(int count, char** argv) {
  if (count > 2) nodes = std::stoi(argv[2]);
  std::map<std::string, std::vector<std::function<void(Worker&)>>> scenes = {
      {"replay", {replay}},
      {"replay-beside-launches", {launch, launch, replay}},
      {"replay-on-several", {launch, launch, replay, replay}},
      {"replay-by-driver", {replay_by_driver}},
      {"replay-beside-transfers", {transfer, replay}},
      {"replay-beside-captures", {capture, replay}},
      {"launch-on-several", {launch, launch, launch, launch}},
      {"transfer-on-several", {transfer, transfer}},
      {"capture", {capture}},
      {"make-graphs", {make_graphs, launch}},
      {"reset", {reset}},
      {"reset-with-graphs", {reset_with_graphs}},
      {"contexts", {new_contexts}},
      {"contexts-on-several", {new_contexts, new_green_contexts, new_green_contexts}},
      {"persistent", {[](Worker& worker) { persistent(worker); }}},
      {"persistent-with-graph", {[](Worker& worker) { persistent(worker, true); }}},
      {"persistent-later", {persistent_later}},
      {"launch-storm", {[](Worker& worker) { storm(worker, 0, 100); }}},
      {"graph-storm", {[](Worker& worker) { storm(worker, 20, 0); }}},
      {"mixed-storm", {[](Worker& worker) { storm(worker, 20, 20); }}},
      {"mixed-storm-later", {storm_later}}};
  signal(SIGSEGV, on_crash), signal(SIGABRT, on_crash);
  // Loading a kernel at its first launch would wait for those that are running.
  cudaFuncAttributes attributes;
  CHECK(cudaFuncGetAttributes(&attributes, spin));
  CHECK(cudaFuncGetAttributes(&attributes, advance));

  std::deque<Worker> workers;
  std::vector<std::thread> threads;
  for (auto& body : scenes.at(argv[1])) {
    threads.emplace_back(body, std::ref(workers.emplace_back()));
    while (!workers.back().rounds) std::this_thread::sleep_for(1ms);
  }
  std::cout << "ready" << std::endl;
  for (long rounds; std::cin >> rounds;) answer(workers, rounds, is_paced);
  is_over = true;
  for (auto& thread : threads) thread.join();
  std::cerr << workers[0].rounds << " rounds" << std::endl;
}

// Launch-bound workloads for bench.py: `storm COMMANDS ANSWERS`.
// For each `one|eight|graph COUNT` read it makes that many launches, and answers with the nanoseconds for one.
// `elsewhere 0` gets the CPU nanoseconds that the process has spent on other threads than the first.
#include <chrono>
#include <ctime>
#include <fstream>
#include <string>
#include <thread>
#include <vector>

__global__ void empty() {}

long cpu_time(clockid_t clock) {
  timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

int main(int, char** argv) {
  std::vector<cudaStream_t> streams(8);
  for (auto& stream : streams) cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);

  constexpr int kNodes = 100;
  cudaGraph_t graph;
  cudaGraphExec_t replay;
  cudaStreamBeginCapture(streams[0], cudaStreamCaptureModeGlobal);
  for (int node = 0; node < kNodes; node++) empty<<<1, 1, 0, streams[0]>>>();
  cudaStreamEndCapture(streams[0], &graph);
  cudaGraphInstantiate(&replay, graph);

  std::ifstream commands(argv[1]);
  std::ofstream answers(argv[2]);
  std::string mode;
  for (long count; commands >> mode >> count;) {
    if (mode == "elsewhere") {
      answers << cpu_time(CLOCK_PROCESS_CPUTIME_ID) - cpu_time(CLOCK_THREAD_CPUTIME_ID) << std::endl;
      continue;
    }
    const size_t threads = mode == "eight" ? streams.size() : 1;
    auto launch = [&](cudaStream_t stream) {
      if (mode == "graph")
        for (long done = 0; done < count; done += kNodes) cudaGraphLaunch(replay, stream);
      else
        for (long done = 0; done < count; done += threads) empty<<<1, 1, 0, stream>>>();
      cudaStreamSynchronize(stream);
    };
    auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> others;
    for (size_t index = 1; index < threads; index++) others.emplace_back(launch, streams[index]);
    launch(streams[0]);
    for (auto& thread : others) thread.join();
    answers << double((std::chrono::steady_clock::now() - start).count()) / count << std::endl;
  }
  return cudaDeviceSynchronize();
}

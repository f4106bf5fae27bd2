// What a native stack adds to a launch. One process records bursts with stacks and without, in turn.
//
//   nvcc -O2 -Iinclude tools/gpu/native_stacks.cu -o native_stacks && gpufetto run -- ./native_stacks
#include <dlfcn.h>
#include <gpufetto.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <vector>

constexpr int kPairs = 101, kLaunches = 4000, kOwnFrames = 20;

__global__ void empty() {}

// Launches from under `depth` frames of the program's own. The barrier keeps each of them.
__attribute__((noinline)) void launch_under(int depth) {
  if (depth == 0) empty<<<1, 1>>>();
  else launch_under(depth - 1);
  asm volatile("" ::: "memory");
}

double nanoseconds_for_a_launch() {
  auto start = std::chrono::steady_clock::now();
  for (int done = 0; done < kLaunches; done++) launch_under(kOwnFrames);
  cudaDeviceSynchronize();
  return double((std::chrono::steady_clock::now() - start).count()) / kLaunches;
}

int main() {
  void* library = dlopen(getenv("GPUFETTO_LIBRARY"), RTLD_NOW);
  auto record = reinterpret_cast<decltype(&gpufetto_record)>(dlsym(library, "gpufetto_record"));
  auto finish = reinterpret_cast<decltype(&gpufetto_finish)>(dlsym(library, "gpufetto_finish"));
  if (!record || !finish) return fputs("Start this under `gpufetto run`.\n", stderr), 1;
  auto burst = [&](const char* settings) {
    auto recording = record("/dev/null", settings);
    if (!recording) fputs("The recording did not start.\n", stderr), exit(1);
    nanoseconds_for_a_launch();
    double time = nanoseconds_for_a_launch();
    finish(recording);
    return time;
  };

  nanoseconds_for_a_launch();
  std::vector<double> bare, added;
  for (int pair = 0; pair < kPairs; pair++) {
    bare.push_back(burst("finalize=off counters=off stacks=off"));
    added.push_back(burst("finalize=off counters=off") - bare.back());
  }
  std::sort(bare.begin(), bare.end());
  std::sort(added.begin(), added.end());
  printf("A launch takes %.0f ns with no stack. A stack adds %.0f ns (quartiles %.0f and %.0f).\n",
         bare[kPairs / 2], added[kPairs / 2], added[kPairs / 4], added[kPairs * 3 / 4]);
}

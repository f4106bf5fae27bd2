// The least that any CUPTI tool must do, as an injection library. It has two uses.
//
// As it is, it only counts kernel, copy and fill records: the floor in the benchmarks.
// With WITH=settings,callbacks,peers, or some of them, it also asks CUPTI for what gpufetto asks
// for, and does nothing with it, which shows how much of our cost is CUPTI's.
//
// With CAPTURE=FILE it saves every record, in the format of src/tracer/backend/cuda/capture.rs:
//   CAPTURE=h200.capture CUDA_INJECTION64_PATH=$PWD/consumer.so gpufetto demo-workload
#include <cuda.h>
#include <cupti.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <mutex>
#include <sstream>
#include <string>
#include <thread>

namespace {

constexpr CUpti_ActivityKind kFloorKinds[] = {CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, CUPTI_ACTIVITY_KIND_MEMCPY,
                                              CUPTI_ACTIVITY_KIND_MEMSET};
size_t buffer_bytes = 1 << 20;
std::mutex flushing;
std::atomic<size_t> records;
FILE* capture;

template <typename... Fields>
void Chunk(char tag, const std::string& tail, const Fields&... fields) {
  uint32_t size = (tail.size() + ... + sizeof fields);
  fputc(tag, capture);
  fwrite(&size, sizeof size, 1, capture);
  (fwrite(&fields, sizeof fields, 1, capture), ...);
  fwrite(tail.data(), 1, tail.size(), capture);
}

void Save(CUpti_Activity* record, uint8_t* end) {
  if (record->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) {
    const char* name = reinterpret_cast<CUpti_ActivityKernel9*>(record)->name;
    Chunk('S', name, name);
  }
  Chunk('R', std::string(reinterpret_cast<char*>(record), reinterpret_cast<char*>(end)));
}

void OnRequest(uint8_t** buffer, size_t* size, size_t* max_records) {
  *buffer = static_cast<uint8_t*>(malloc(buffer_bytes));
  *size = buffer_bytes;
  *max_records = 0;
}

void OnComplete(CUcontext, uint32_t, uint8_t* buffer, size_t, size_t used) {
  CUpti_Activity *record = nullptr, *previous = nullptr;
  for (; cuptiActivityGetNextRecord(buffer, used, &record) == CUPTI_SUCCESS; previous = record) {
    records++;
    if (capture && previous) Save(previous, reinterpret_cast<uint8_t*>(record));
  }
  if (capture && previous) Save(previous, buffer + used);
  free(buffer);
}

void SaveContext() {
  uint32_t version;
  cuptiGetVersion(&version);
  Chunk('V', "", version);
  const char* text;
  for (auto domain : {CUPTI_CB_DOMAIN_DRIVER_API, CUPTI_CB_DOMAIN_RUNTIME_API})
    for (uint32_t id = 1; id < 4096; id++)
      if (cuptiGetCallbackName(domain, id, &text) == CUPTI_SUCCESS) Chunk('N', text, domain, id);
  int attributes[128] = {};
  for (int id = 1; id < 128; id++) cuDeviceGetAttribute(&attributes[id], CUdevice_attribute(id), 0);
  char name[256];
  size_t memory;
  cuDeviceGetName(name, sizeof name, 0);
  cuDeviceTotalMem(&memory, 0);
  // Which card it was is nobody's business.
  Chunk('D', name, uint32_t{0}, CUuuid{}, memory, attributes);
}

uint64_t Now() {
  timespec now;
  clock_gettime(CLOCK_BOOTTIME, &now);
  return now.tv_sec * uint64_t{1'000'000'000} + now.tv_nsec;
}

void FlushEveryTick() {
  for (;;) {
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    std::lock_guard<std::mutex> lock(flushing);
    cuptiActivityFlushAll(0);
  }
}

void SubscribeToLaunches() {
  CUpti_SubscriberHandle subscriber;
  cuptiSubscribe(&subscriber, [](void*, CUpti_CallbackDomain, CUpti_CallbackId, const void*) {}, nullptr);
  const char* name;
  for (auto domain : {CUPTI_CB_DOMAIN_RUNTIME_API, CUPTI_CB_DOMAIN_DRIVER_API})
    for (uint32_t id = 1; id < 4096; id++)
      if (cuptiGetCallbackName(domain, id, &name) == CUPTI_SUCCESS && std::string(name).find("Launch") != std::string::npos)
        cuptiEnableCallback(1, subscriber, domain, id);
}

// All that gpufetto asks for, but callbacks and copies between GPUs.
void UseOurSettings() {
  buffer_bytes = 64 << 10;
  std::thread(FlushEveryTick).detach();
  cuptiActivityRegisterTimestampCallback(Now);
  for (auto kind : {CUPTI_ACTIVITY_KIND_OVERHEAD, CUPTI_ACTIVITY_KIND_MEMORY2}) cuptiActivityEnable(kind);
}

void Add(const std::string& name) {
  if (name == "settings") UseOurSettings();
  else if (name == "callbacks") SubscribeToLaunches();
  else if (name == "peers") cuptiActivityEnable(CUPTI_ACTIVITY_KIND_MEMCPY2);
  else fprintf(stderr, "WITH names an unknown thing: %s\n", name.c_str()), abort();
}

void AtExit() {
  // For good: CUPTI's own exit handlers come next.
  flushing.lock();
  cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
  size_t dropped = 0;
  cuptiActivityGetNumDroppedRecords(nullptr, 0, &dropped);
  fprintf(stderr, "%zu records; %s\n", records.load(), dropped ? "some LOST" : "nothing lost");
  if (capture) SaveContext(), fclose(capture);
}

}  // namespace

// paired.py calls these two around each burst.
extern "C" void StartFloor() {
  cuptiActivityRegisterCallbacks(OnRequest, OnComplete);
  for (auto kind : kFloorKinds) cuptiActivityEnable(kind);
}

// Returns the number of records since the last call.
extern "C" size_t StopFloor() {
  for (auto kind : kFloorKinds) cuptiActivityDisable(kind);
  cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
  return records.exchange(0);
}

extern "C" int InitializeInjection() {
  cuptiActivityRegisterCallbacks(OnRequest, OnComplete);
  std::istringstream additions(getenv("WITH") ?: "");
  for (std::string name; std::getline(additions, name, ',');) Add(name);
  StartFloor();
  if (const char* path = getenv("CAPTURE")) {
    capture = fopen(path, "wb");
    for (auto kind : {CUPTI_ACTIVITY_KIND_DRIVER, CUPTI_ACTIVITY_KIND_RUNTIME, CUPTI_ACTIVITY_KIND_SYNCHRONIZATION,
                      CUPTI_ACTIVITY_KIND_CUDA_EVENT, CUPTI_ACTIVITY_KIND_OVERHEAD, CUPTI_ACTIVITY_KIND_MEMORY2})
      cuptiActivityEnable(kind);
  }
  atexit(AtExit);
  return 1;
}

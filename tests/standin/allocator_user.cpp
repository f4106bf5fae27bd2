// Lets Python use PyTorch's real allocator without the rest of PyTorch, which needs a real GPU.
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>

namespace allocator = c10::cuda::CUDACachingAllocator;

extern "C" {
void start() { allocator::init(c10::cuda::device_count()); }

// Returns null if the allocator throws the exception that Python knows as OutOfMemoryError.
void *allocate(size_t bytes) {
  try {
    return allocator::raw_alloc_with_stream(bytes, nullptr);
  } catch (const c10::OutOfMemoryError &) {
    return nullptr;
  }
}

void release(void *block) { allocator::raw_delete(block); }
void empty_cache() { allocator::emptyCache(); }
void limit_to(double fraction) { allocator::setMemoryFraction(fraction, 0); }
int64_t max_memory_allocated() { return allocator::getDeviceStats(0).allocated_bytes[0].peak; }
int64_t max_memory_reserved() { return allocator::getDeviceStats(0).reserved_bytes[0].peak; }
int64_t num_alloc_retries() { return allocator::getDeviceStats(0).num_alloc_retries; }
}

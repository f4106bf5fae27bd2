/* A stand-in Level Zero driver, for the real loader, PTI and SYCL runtime to run on. It follows the
 * descriptions in level_zero/ze_api.h. Its GPU runs each queue's commands in order and in real
 * time, behind the program's back. It runs no code: a kernel lasts as many nanoseconds as its first
 * argument says. A command must be submitted after those that it waits for. */
#include <level_zero/ze_ddi.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { KERNEL_NS = 50000, COPY_NS = 20000, FILL_NS = 10000, BARRIER_NS = 1000, LATENCY_NS = 20000 };
enum { MAX_WAITS = 16, MAX_ALLOCATIONS = 1024 };
#define NEVER UINT64_MAX

/* The loader keeps a pointer of its own at the start of every handle. */
struct pool { void *reserved; uint32_t flags; };
struct event { void *reserved; struct pool *pool; uint64_t start, end; }; /* Fences too. */
struct kernel { void *reserved; uint64_t duration; char name[64]; };
struct command {
  uint64_t duration;
  struct event *signal, *reset, *waits[MAX_WAITS];
  /* For a query of the first awaited event's times. */
  ze_kernel_timestamp_result_t *times;
};
/* A command queue, a list of commands for one, or an immediate list, which is both. */
struct queue { void *reserved; int is_immediate; uint64_t busy_until; struct command *commands; size_t count; };
struct allocation { char *start; size_t size; ze_memory_type_t type; };

static struct { void *reserved; } driver, device, context;
static struct allocation allocations[MAX_ALLOCATIONS];
static _Atomic size_t allocation_count;

static uint64_t now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC_RAW, &time);
  return time.tv_sec * 1000000000ull + time.tv_nsec;
}

static ze_result_t ok(void) { return ZE_RESULT_SUCCESS; }
static ze_result_t make(void *out, size_t size) { return *(void **)out = calloc(1, size), 0; }
static ze_result_t one(uint32_t *count, void **out, void *object) { if (out) *out = object; return *count = 1, 0; }

/* The device. Unified Runtime's adapters (level_zero/device.cpp) turn down one that says less. */

static ze_result_t get_drivers(uint32_t *count, void **out) { return one(count, out, &driver); }
static ze_result_t get_devices(void *, uint32_t *count, void **out) { return one(count, out, &device); }
static ze_result_t get_none(void *, uint32_t *count, void *) { return *count = 0; }
static ze_result_t get_version(void *, ze_api_version_t *out) { return *out = ZE_API_VERSION_CURRENT, 0; }
static ze_result_t get_extension(void *, const char *, void **) { return ZE_RESULT_ERROR_UNSUPPORTED_FEATURE; }
static ze_result_t get_device(void *, void **out) { return *out = &device, 0; }
static ze_result_t get_context(void *, void **out) { return *out = &context, 0; }
static ze_result_t get_zero(void *, uint32_t *out) { return *out = 0; }
static ze_result_t get_times(void *, uint64_t *host, uint64_t *gpu) { return *host = *gpu = now(), 0; }
static ze_result_t get_pci(void *, ze_pci_ext_properties_t *out) { return out->address = (ze_pci_address_ext_t){0, 3, 0, 0}, 0; }
static ze_result_t create_context(void *, void *, void **out) { return *out = &context, 0; }

static ze_result_t get_properties(void *, ze_device_properties_t *out) {
  *out = (ze_device_properties_t){
      .stype = out->stype, .pNext = out->pNext, .type = ZE_DEVICE_TYPE_GPU, .vendorId = 0x8086,
      .name = "Stand-in GPU", .maxMemAllocSize = 1 << 30, .timestampValidBits = 60, .kernelTimestampValidBits = 60,
      .timerResolution = out->stype == ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES_1_2 ? 1000000000 : 1};
  /* As in uuidReadFromTelem (compute-runtime, product_helper_uuid_xehp_and_later.inl), a UUID is the card's serial number,
   * zeros, and the tile's index plus one. SIM_TILE makes the device a tile, as ZE_AFFINITY_MASK does. */
  out->uuid.id[15] = getenv("SIM_TILE") ? atoi(getenv("SIM_TILE")) + 1 : 0;
  return memset(out->uuid.id, 0xc3, 8), 0;
}

static ze_result_t get_limits(void *, ze_device_compute_properties_t *out) {
  out->maxTotalGroupSize = out->maxGroupSizeX = out->maxGroupSizeY = out->maxGroupSizeZ = 1024;
  return out->maxGroupCountX = out->maxGroupCountY = out->maxGroupCountZ = 1 << 30, 0;
}

static ze_result_t get_engines(void *, uint32_t *count, ze_command_queue_group_properties_t *out) {
  if (out) {
    out->flags = ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE | ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COPY;
    out->numQueues = 1, out->maxMemoryFillPatternSize = 128;
  }
  return *count = 1, 0;
}

static ze_result_t get_memories(void *, uint32_t *count, ze_device_memory_properties_t *out) {
  if (out) out->totalSize = 1 << 30;
  return *count = 1, 0;
}

static ze_result_t get_access(void *, ze_device_memory_access_properties_t *out) {
  out->hostAllocCapabilities = out->deviceAllocCapabilities = ZE_MEMORY_ACCESS_CAP_FLAG_RW;
  return out->sharedSingleDeviceAllocCapabilities = ZE_MEMORY_ACCESS_CAP_FLAG_RW, 0;
}

/* Memory. It is never freed, and nothing is copied. The adapters' pools count on the alignment. */

static ze_result_t allocate(ze_memory_type_t type, size_t size, void **out) {
  size_t index = allocation_count++;
  if (index >= MAX_ALLOCATIONS || posix_memalign(out, 2 << 20, size)) return ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY;
  return allocations[index] = (struct allocation){*out, size, type}, 0;
}

static ze_result_t allocate_device(void *, void *, size_t size, size_t, void *, void **out) { return allocate(ZE_MEMORY_TYPE_DEVICE, size, out); }
static ze_result_t allocate_host(void *, void *, size_t size, size_t, void **out) { return allocate(ZE_MEMORY_TYPE_HOST, size, out); }

static ze_result_t get_allocation(void *, char *pointer, ze_memory_allocation_properties_t *out, void **owner) {
  out->type = ZE_MEMORY_TYPE_UNKNOWN, out->pageSize = 64 << 10;
  for (struct allocation *it = allocations; it < allocations + MAX_ALLOCATIONS; it++)
    if (it->start <= pointer && pointer < it->start + it->size) out->type = it->type;
  if (owner) *owner = out->type == ZE_MEMORY_TYPE_DEVICE ? &device : NULL;
  return 0;
}

/* Kernels. Any bytes will do for a module, and it has a kernel of every name. */

static ze_result_t create_module(void *, void *, void *, void *out, void *log) {
  if (log) make(log, sizeof(void *));
  return make(out, sizeof(void *));
}

static ze_result_t create_kernel(void *, const ze_kernel_desc_t *description, struct kernel **out) {
  make(out, sizeof **out);
  strncpy((*out)->name, description->pKernelName, sizeof (*out)->name - 1);
  return (*out)->duration = KERNEL_NS, 0;
}

static ze_result_t set_argument(struct kernel *kernel, uint32_t index, size_t size, const void *value) {
  if (index == 0 && size == sizeof kernel->duration) memcpy(&kernel->duration, value, size);
  return 0;
}

static ze_result_t get_name(struct kernel *kernel, size_t *size, char *name) {
  if (name) strcpy(name, kernel->name);
  return *size = strlen(kernel->name) + 1, 0;
}

static ze_result_t suggest_group(void *, uint32_t, uint32_t, uint32_t, uint32_t *x, uint32_t *y, uint32_t *z) { return *x = *y = *z = 1, 0; }

/* Events. One is signalled once its end has come. */

static ze_result_t wait_until(const volatile uint64_t *time, uint64_t timeout) {
  for (uint64_t start = now(); now() < *time; nanosleep(&(struct timespec){0, 100000}, NULL))
    if (now() - start >= timeout) return ZE_RESULT_NOT_READY;
  return 0;
}

static ze_result_t create_pool(void *, const ze_event_pool_desc_t *description, uint32_t, void *, struct pool **out) {
  return make(out, sizeof **out), (*out)->flags = description->flags, 0;
}

static ze_result_t create_event(struct pool *pool, void *, struct event **out) {
  return make(out, sizeof **out), **out = (struct event){.pool = pool, .end = NEVER}, 0;
}

static ze_result_t get_pool(struct event *event, void **out) { return *out = event->pool, 0; }
static ze_result_t get_pool_flags(struct pool *pool, uint32_t *out) { return *out = pool->flags, 0; }
static ze_result_t signal_event(struct event *event) { return event->start = event->end = now(), 0; }
static ze_result_t reset_event(struct event *event) { return event->end = NEVER, 0; }
static ze_result_t await_event(struct event *event, uint64_t timeout) { return wait_until(&event->end, timeout); }
static ze_result_t query_event(struct event *event) { return await_event(event, 0); }

static ze_kernel_timestamp_result_t times_of(struct event *event) {
  return (ze_kernel_timestamp_result_t){{event->start, event->end}, {event->start, event->end}};
}

static ze_result_t get_timestamp(struct event *event, ze_kernel_timestamp_result_t *out) {
  if (query_event(event)) return ZE_RESULT_NOT_READY;
  return *out = times_of(event), 0;
}

/* Commands. When each will run is worked out as it is submitted. */

static void submit(struct queue *queue, const struct command *command) {
  uint64_t start = now() + LATENCY_NS;
  if (start < queue->busy_until) start = queue->busy_until;
  for (int i = 0; i < MAX_WAITS && command->waits[i]; i++)
    if (command->waits[i]->end != NEVER && start < command->waits[i]->end) start = command->waits[i]->end;
  queue->busy_until = start + command->duration;
  if (command->times) *command->times = times_of(command->waits[0]);
  if (command->reset) reset_event(command->reset);
  if (command->signal) command->signal->start = start, command->signal->end = queue->busy_until;
}

static ze_result_t append(struct queue *list, struct command command, uint32_t wait_count, void *waits) {
  if (wait_count > MAX_WAITS) return ZE_RESULT_ERROR_INVALID_SIZE;
  if (wait_count) memcpy(command.waits, waits, wait_count * sizeof(void *));
  if (list->is_immediate) return submit(list, &command), 0;
  list->commands = realloc(list->commands, (list->count + 1) * sizeof command);
  return list->commands[list->count++] = command, 0;
}

static ze_result_t execute(struct queue *queue, uint32_t count, struct queue **lists, struct event *fence) {
  for (uint32_t i = 0; i < count; i++)
    for (size_t j = 0; j < lists[i]->count; j++) submit(queue, &lists[i]->commands[j]);
  return submit(queue, &(struct command){.signal = fence}), 0;
}

static ze_result_t create_queue(void *, void *, void *, struct queue **out) { return make(out, sizeof **out); }
static ze_result_t create_immediate(void *, void *, void *, struct queue **out) { return make(out, sizeof **out), (*out)->is_immediate = 1, 0; }
static ze_result_t is_immediate(struct queue *list, ze_bool_t *out) { return *out = list->is_immediate, 0; }
static ze_result_t reset_list(struct queue *list) { return list->count = 0; }
static ze_result_t await_queue(struct queue *queue, uint64_t timeout) { return wait_until(&queue->busy_until, timeout); }

/* The parameters with which most commands end. */
#define EVENTS struct event *signal, uint32_t wait_count, void *waits
#define APPEND(...) append(list, (struct command){.signal = signal, __VA_ARGS__}, wait_count, waits)

static ze_result_t launch(void *list, struct kernel *kernel, void *, EVENTS) { return APPEND(.duration = kernel->duration); }
static ze_result_t copy(void *list, void *, void *, size_t, EVENTS) { return APPEND(.duration = COPY_NS); }
static ze_result_t fill(void *list, void *, void *, size_t, size_t, EVENTS) { return APPEND(.duration = FILL_NS); }
static ze_result_t barrier(void *list, EVENTS) { return APPEND(.duration = BARRIER_NS); }
static ze_result_t append_query(void *list, uint32_t, void *, void *out, void *, EVENTS) { return APPEND(.times = out); }
static ze_result_t append_wait(void *list, uint32_t count, void *events) { return append(list, (struct command){0}, count, events); }
static ze_result_t append_signal(void *list, void *event) { return append(list, (struct command){.signal = event}, 0, NULL); }
static ze_result_t append_reset(void *list, void *event) { return append(list, (struct command){.reset = event}, 0, NULL); }

/* Every function of a table succeeds, and those that are set do more. */
#define SET(member, function) table->pfn##member = (void *)function
#define TABLE(Name, name, ...)                                                           \
  ze_result_t zeGet##Name##ProcAddrTable(ze_api_version_t, ze_##name##_dditable_t *table) { \
    for (size_t i = 0; i < sizeof *table / sizeof(void *); i++) ((void **)table)[i] = ok; \
    __VA_ARGS__;                                                                         \
    return 0;                                                                            \
  }

TABLE(Global, global, SET(InitDrivers, get_drivers))
TABLE(Driver, driver, SET(Get, get_drivers), SET(GetApiVersion, get_version), SET(GetExtensionProperties, get_none),
      SET(GetExtensionFunctionAddress, get_extension))
TABLE(Device, device, SET(Get, get_devices), SET(GetSubDevices, get_none), SET(GetProperties, get_properties),
      SET(GetGlobalTimestamps, get_times), SET(PciGetPropertiesExt, get_pci), SET(GetComputeProperties, get_limits),
      SET(GetCommandQueueGroupProperties, get_engines), SET(GetMemoryProperties, get_memories),
      SET(GetMemoryAccessProperties, get_access))
TABLE(Context, context, SET(Create, create_context))
TABLE(CommandQueue, command_queue, SET(Create, create_queue), SET(GetIndex, get_zero), SET(GetOrdinal, get_zero),
      SET(ExecuteCommandLists, execute), SET(Synchronize, await_queue))
TABLE(CommandList, command_list, SET(Create, create_queue), SET(CreateImmediate, create_immediate), SET(Reset, reset_list),
      SET(AppendLaunchKernel, launch), SET(AppendMemoryCopy, copy), SET(AppendMemoryFill, fill), SET(AppendBarrier, barrier),
      SET(AppendWaitOnEvents, append_wait), SET(AppendSignalEvent, append_signal), SET(AppendEventReset, append_reset),
      SET(AppendQueryKernelTimestamps, append_query), SET(HostSynchronize, await_queue), SET(GetDeviceHandle, get_device),
      SET(GetContextHandle, get_context), SET(GetOrdinal, get_zero), SET(ImmediateGetIndex, get_zero), SET(IsImmediate, is_immediate))
TABLE(EventPool, event_pool, SET(Create, create_pool), SET(GetContextHandle, get_context), SET(GetFlags, get_pool_flags))
TABLE(Event, event, SET(Create, create_event), SET(QueryKernelTimestamp, get_timestamp), SET(GetEventPool, get_pool),
      SET(HostSignal, signal_event), SET(HostReset, reset_event), SET(HostSynchronize, await_event), SET(QueryStatus, query_event))
TABLE(Fence, fence, SET(Create, create_event), SET(Reset, reset_event), SET(HostSynchronize, await_event), SET(QueryStatus, query_event))
TABLE(Module, module, SET(Create, create_module), SET(GetKernelNames, get_none))
TABLE(Kernel, kernel, SET(Create, create_kernel), SET(GetName, get_name), SET(SetArgumentValue, set_argument),
      SET(SuggestGroupSize, suggest_group))
TABLE(Mem, mem, SET(AllocDevice, allocate_device), SET(AllocHost, allocate_host), SET(GetAllocProperties, get_allocation))
TABLE(Image, image)
TABLE(ModuleBuildLog, module_build_log)
TABLE(PhysicalMem, physical_mem)
TABLE(Sampler, sampler)
TABLE(VirtualMem, virtual_mem)

#include "ze_sysman.c"

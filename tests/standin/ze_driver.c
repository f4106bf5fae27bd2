/* A stand-in Level Zero driver, for the real loader and the real PTI to run on. Its GPU
 * finishes each command at once, and reports a fixed time for each kind. */
#include <level_zero/ze_ddi.h>
#include <stdlib.h>
#include <string.h>

#include "sim.h"

enum { KERNEL_NS = 50000, COPY_NS = 20000, FILL_NS = 10000, BARRIER_NS = 1000 };

/* The loader keeps a pointer of its own at the start of a handle. */
struct object { void *reserved; uint64_t start, end; char name[64]; };
static struct object driver, device, context, device_memory[16];

static uint64_t now(void) { return sim_clock(CLOCK_MONOTONIC_RAW); }
static ze_result_t ok(void) { return 0; }
static ze_result_t make(void *out) { return *(void **)out = calloc(1, sizeof(struct object)), 0; }
static ze_result_t one(uint32_t *count, void **out, void *object) { if (out) *out = object; return *count = 1, 0; }

static ze_result_t get_drivers(uint32_t *count, void **out) { return one(count, out, &driver); }
static ze_result_t get_devices(void *, uint32_t *count, void **out) { return one(count, out, &device); }
static ze_result_t get_none(void *, uint32_t *count, void *) { return *count = 0; }
static ze_result_t get_version(void *, ze_api_version_t *out) { return *out = ZE_API_VERSION_CURRENT, 0; }
static ze_result_t get_extension(void *, const char *, void **) { return ZE_RESULT_ERROR_UNSUPPORTED_FEATURE; }
static ze_result_t get_device(void *, void **out) { return *out = &device, 0; }
static ze_result_t get_context(void *, void **out) { return *out = &context, 0; }
static ze_result_t get_zero(void *, uint32_t *out) { return *out = 0; }
static ze_result_t get_true(void *, ze_bool_t *out) { return *out = 1, 0; }
static ze_result_t get_pool_flags(void *, uint32_t *out) { return *out = ZE_EVENT_POOL_FLAG_KERNEL_TIMESTAMP, 0; }
static ze_result_t get_times(void *, uint64_t *host, uint64_t *gpu) { return *host = *gpu = now(), 0; }
static ze_result_t get_pci(void *, ze_pci_ext_properties_t *out) { return out->address = (ze_pci_address_ext_t){0, 3, 0, 0}, 0; }
static ze_result_t create_context(void *, void *, void **out) { return *out = &context, 0; }
static ze_result_t create_3(void *, void *, void *out) { return make(out); }
static ze_result_t create_4(void *, void *, void *, void *out) { return make(out); }
static ze_result_t create_5(void *, void *, void *, void *, void *out) { return make(out); }
static ze_result_t allocate(void *, void *, size_t, size_t, void *, void **out) { return *out = device_memory, 0; }

static ze_result_t get_properties(void *, ze_device_properties_t *out) {
  out->type = ZE_DEVICE_TYPE_GPU;
  out->timerResolution = out->stype == ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES_1_2 ? 1000000000 : 1;
  out->timestampValidBits = out->kernelTimestampValidBits = 60;
  return memset(out->uuid.id, 0xc3, sizeof out->uuid.id), 0;
}

static ze_result_t get_allocation(void *, void *pointer, ze_memory_allocation_properties_t *out, void **owner) {
  if (owner) *owner = pointer == device_memory ? &device : NULL;
  return out->type = pointer == device_memory ? ZE_MEMORY_TYPE_DEVICE : ZE_MEMORY_TYPE_HOST, 0;
}

static ze_result_t create_kernel(void *, const ze_kernel_desc_t *description, struct object **out) {
  return make(out), strcpy((*out)->name, description->pKernelName), 0;
}

static ze_result_t get_name(struct object *kernel, size_t *size, char *name) {
  if (name) strcpy(name, kernel->name);
  return *size = strlen(kernel->name) + 1, 0;
}

static ze_result_t get_timestamp(struct object *event, ze_kernel_timestamp_result_t *out) {
  return out->global = out->context = (ze_kernel_timestamp_data_t){event->start, event->end}, 0;
}

static ze_result_t run(struct object *event, uint64_t duration) {
  uint64_t start = now() + 2000;
  if (event) event->start = start, event->end = start + duration;
  while (now() < start + duration) continue;
  return 0;
}

static ze_result_t launch(void *, void *, void *, void *event) { return run(event, KERNEL_NS); }
static ze_result_t copy(void *, void *, void *, size_t, void *event) { return run(event, COPY_NS); }
static ze_result_t fill(void *, void *, void *, size_t, size_t, void *event) { return run(event, FILL_NS); }
static ze_result_t barrier(void *, void *event) { return run(event, BARRIER_NS); }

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
      SET(GetGlobalTimestamps, get_times), SET(PciGetPropertiesExt, get_pci), SET(GetCommandQueueGroupProperties, get_none))
TABLE(Context, context, SET(Create, create_context))
TABLE(CommandQueue, command_queue, SET(Create, create_4), SET(GetIndex, get_zero), SET(GetOrdinal, get_zero))
TABLE(CommandList, command_list, SET(Create, create_4), SET(CreateImmediate, create_4), SET(AppendLaunchKernel, launch),
      SET(AppendMemoryCopy, copy), SET(AppendMemoryFill, fill), SET(AppendBarrier, barrier), SET(GetDeviceHandle, get_device),
      SET(GetContextHandle, get_context), SET(GetOrdinal, get_zero), SET(ImmediateGetIndex, get_zero), SET(IsImmediate, get_true))
TABLE(EventPool, event_pool, SET(Create, create_5), SET(GetContextHandle, get_context), SET(GetFlags, get_pool_flags))
TABLE(Event, event, SET(Create, create_3), SET(QueryKernelTimestamp, get_timestamp), SET(GetEventPool, get_context))
TABLE(Module, module, SET(Create, create_4))
TABLE(Kernel, kernel, SET(Create, create_kernel), SET(GetName, get_name))
TABLE(Mem, mem, SET(AllocDevice, allocate), SET(GetAllocProperties, get_allocation))
TABLE(Fence, fence)
TABLE(Image, image)
TABLE(ModuleBuildLog, module_build_log)
TABLE(PhysicalMem, physical_mem)
TABLE(Sampler, sampler)
TABLE(VirtualMem, virtual_mem)

/* The loader insists on the tables for tools and system management, which stay empty. */
#include "ze_empty_tables.inc"

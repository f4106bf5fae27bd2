/* A stand-in for libcupti, built from NVIDIA's headers, with the real one's habits: one
 * subscriber, one pair of buffer callbacks, a wall clock unless told otherwise, and no
 * plain flush of a buffer with unfinished work in it. It is harsher in two ways: it holds
 * its lock while it calls back, and it spoils each kernel's name right afterwards.
 *
 * It attaches and finalizes as CUPTI 13.0 and 13.5 were measured to on an H100. Both wait for
 * running work, and attaching holds up the program's calls meanwhile. Finalizing spoils each graph
 * last launched with records off or launched during it, and crashes beside a capture or a change
 * of contexts. It also spoils each graph that was instantiated while graphs were traced whole. Any
 * other graph crashes 13.0 while they are, and gets no record from later versions.
 *
 * As measured with both, a graph that is launched with records off overwrites the end times of its last
 * recorded launch, until those records are delivered.
 *
 * As measured with 13.0, a node in an untaken branch gets a record that never ends, unless its graph
 * was instantiated while kernels were recorded. Up to 13.3, each launch of a thread that has
 * instantiated a graph leaks 32 bytes, also with no records on and no subscriber.
 *
 * With 13.0 on an H100 and an H200, records that go off beside copies crash a later recording now and
 * then. Here each such copy spoils its thread, whose next recorded kernel crashes, until a finalize.
 *
 * SIM_VERSION changes the version, SIM_FAIL names a function that fails or the kind of peer copies,
 * SIM_STRAGGLER and SIM_OPEN_STRAGGLER take a buffer late, and SIM_PAD lengthens every record as a future release might. */
#define _GNU_SOURCE
#include <cupti_activity.h>
#include <cupti_callbacks.h>
#include <cupti_version.h>
#include <pthread.h>
#include <signal.h>
#include <malloc.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "sim.h"

#if CUPTI_API_VERSION >= 130000
typedef CUpti_ActivityKernel10 Kernel;
#else
typedef CUpti_ActivityKernel9 Kernel;
#endif

#define IDS 1024
static const char *names[3][IDS] = {
#include "callback_names.inc"
};

/* What tests look at. */
struct { uint64_t subscribed, kinds, finalized, finalized_in_callback, waits_for_work, clock_registrations, other_records,
                  flushes, flushes_held, attaches_in_a_change, held_callback, is_enabling_held,
                  chosen_kernel_bytes, refused_calls, other_subscribers, buffers_out, leaked_bytes,
                  tables_allocated_late; } sim_state;

static struct buffer { uint8_t *data; size_t size, used; uint64_t busy_until; Kernel *unfinished; uint32_t hidden_kind; } buffers[4096];
static int buffer_count, last_is_open, system_thread_ids, event_timestamps;
static size_t dropped, padding;
static uint64_t wall_lead, tool_lead;
static uint32_t correlations, version;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static CUpti_BuffersCallbackRequestFunc request;
static CUpti_BuffersCallbackCompleteFunc complete;
static CUpti_TimestampCallbackFunc tool_clock;
static CUpti_CallbackFunc volatile subscriber;
static uint8_t enabled[4][IDS];
static __thread int in_callback;
static const char *failing;
static volatile int is_finalizing, has_seen_capture, holds_flushes;
static uint8_t was_launched_unrecorded[SIM_HANDLES], is_prepared_whole[SIM_HANDLES], is_prepared[SIM_HANDLES];
static uint32_t last_recorded_launch[SIM_HANDLES];
static __thread int has_instantiated;
/* This counts attachments from 1. */
static __thread uint64_t spoiled_in;
static void *volatile leaked;
static int has_whole_graphs, is_shared, has_had_sole_client;

#define MAY_FAIL if (failing && !strcmp(failing, __func__)) return CUPTI_ERROR_UNKNOWN
#define SOLE_ONLY if (is_shared) return sim_state.refused_calls++, CUPTI_ERROR_NOT_COMPATIBLE
#define IS_ON(kind) (sim_state.kinds >> (kind) & 1)
#define KIND(name) CUPTI_ACTIVITY_KIND_##name

static uint64_t wall_clock(void) { return sim_clock(CLOCK_REALTIME); }

/* How far `clock` is ahead of the boot clock, to the nearest microsecond. */
static uint64_t lead_of(CUpti_TimestampCallbackFunc clock) {
  int64_t least = INT64_MIN, most = INT64_MAX;
  for (int reading = 0; reading < 1000; reading++) {
    uint64_t before = sim_clock(CLOCK_BOOTTIME), time = clock(), after = sim_clock(CLOCK_BOOTTIME);
    if ((int64_t)(time - after) > least) least = time - after;
    if ((int64_t)(time - before) < most) most = time - before;
  }
  return (least + (most - least) / 2 + 500) / 1000 * 1000;
}

static void set_clock(CUpti_TimestampCallbackFunc clock) { tool_lead = clock ? lead_of(clock) : 0, tool_clock = clock; }

/* A time of 0 stands for none. */
static uint64_t stamp(uint64_t boot_time) { return boot_time ? boot_time + (tool_clock ? tool_lead : wall_lead) : 0; }
uint64_t sim_stamp(uint64_t boot_time) { return stamp(boot_time); }

static size_t size_of(uint32_t kind) {
  size_t sizes[64] = {
      [KIND(CONCURRENT_KERNEL)] = sizeof(Kernel),          [KIND(MEMCPY)] = sizeof(CUpti_ActivityMemcpy6),
      [KIND(MEMCPY2)] = sizeof(CUpti_ActivityMemcpyPtoP4), [KIND(MEMSET)] = sizeof(CUpti_ActivityMemset4),
      [KIND(RUNTIME)] = sizeof(CUpti_ActivityAPI),         [KIND(DRIVER)] = sizeof(CUpti_ActivityAPI),
      [KIND(OVERHEAD)] = sizeof(CUpti_ActivityOverhead3),  [KIND(MEMORY2)] = sizeof(CUpti_ActivityMemory4),
      [KIND(CUDA_EVENT)] = sizeof(CUpti_ActivityCudaEvent2), [KIND(GRAPH_TRACE)] = sizeof(CUpti_ActivityGraphTrace2),
      [KIND(SYNCHRONIZATION)] = sizeof(CUpti_ActivitySynchronization2)};
  return (kind < 64 && sizes[kind] ? sizes[kind] : 16) + padding;
}

static int is_unfinished_fill(struct buffer *buffer, size_t at, uint64_t now) {
  CUpti_ActivityMemset4 *fill = (CUpti_ActivityMemset4 *)(buffer->data + at);
  return fill->kind == KIND(MEMSET) && at + sizeof *fill <= buffer->used && buffer->busy_until > now && fill->end > stamp(now);
}

/* As measured with CUPTI 13.0: the record of unfinished work has no kind yet, and an iteration over the
   buffer that holds it stops there. Only the first is hidden here, since nothing can get past that one. */
static void hide_first_unfinished(struct buffer *buffer, uint64_t now) {
  for (size_t at = 0; at < buffer->used; at += size_of(*(uint32_t *)(buffer->data + at))) {
    Kernel *kernel = (Kernel *)(buffer->data + at);
    int is_kernel = kernel->kind == KIND(CONCURRENT_KERNEL) && at + sizeof(Kernel) <= buffer->used;
    if (is_kernel ? kernel->completed > now : is_unfinished_fill(buffer, at, now)) {
      buffer->hidden_kind = kernel->kind;
      (buffer->unfinished = kernel)->kind = KIND(INVALID);
      return;
    }
  }
}

static void deliver(int forced) {
  uint64_t now = sim_clock(CLOCK_BOOTTIME);
  int kept = 0;
  for (int i = 0; i < buffer_count; i++) {
    struct buffer buffer = buffers[i];
    if (buffer.unfinished) buffer.unfinished->kind = buffer.hidden_kind, buffer.unfinished = NULL;
    if (!forced && buffer.busy_until > now) {
      hide_first_unfinished(&buffer, now);
      buffers[kept++] = buffer;
      continue;
    }
    char *kernel_names[buffer.used / sizeof(Kernel) + 1];
    int name_count = 0;
    for (size_t at = 0; at < buffer.used; at += size_of(*(uint32_t *)(buffer.data + at))) {
      Kernel *kernel = (Kernel *)(buffer.data + at);
      CUpti_ActivityMemset4 *fill = (CUpti_ActivityMemset4 *)kernel;
      if (is_unfinished_fill(&buffer, at, now)) fill->start = fill->end = 0;
      if (kernel->kind != KIND(CONCURRENT_KERNEL) || at + sizeof(Kernel) > buffer.used) continue;
      if (kernel->completed > now) kernel->start = kernel->end = 0;
      if (kernel->name) kernel_names[name_count++] = (char *)kernel->name;
    }
    complete(NULL, 0, buffer.data, buffer.size, buffer.used);
    while (name_count--) free(memset(kernel_names[name_count], '#', strlen(kernel_names[name_count])));
  }
  sim_state.buffers_out = buffer_count = kept;
  last_is_open = 0;
}

/* The real driver refuses the calls of a forked child. Here they go on, which is harder on gpufetto,
   so the child must not inherit the lock from a thread that was flushing. */
static void take_lock(void) { pthread_mutex_lock(&lock); }
static void release_lock(void) { pthread_mutex_unlock(&lock); }
__attribute__((constructor)) static void hold_lock_across_forks(void) { pthread_atfork(take_lock, release_lock, release_lock); }

static void open_buffer(void) {
  struct buffer fresh = {0};
  size_t max_records;
  request(&fresh.data, &fresh.size, &max_records);
  if (!fresh.data && version < 27) abort();
  if (fresh.data) memset(fresh.data, 0, fresh.size), buffers[buffer_count++] = fresh, last_is_open = 1;
}

/* Adds `size` bytes as they are, or with a size of 0 a whole record of a kind that is on. */
void sim_record(const void *record, size_t size, uint64_t busy_until) {
  uint32_t kind = *(uint32_t *)record;
  if (!size && !IS_ON(kind)) return;
  size_t room = size ? size : size_of(kind);
  pthread_mutex_lock(&lock);
  if (!last_is_open || buffers[buffer_count - 1].used + room > buffers[buffer_count - 1].size) {
    deliver(0);
    open_buffer();
  }
  if (last_is_open) {
    struct buffer *buffer = &buffers[buffer_count - 1];
    Kernel *copy = memcpy(memset(buffer->data + buffer->used, 0x5a, room), record, size ? size : room - padding);
    if (kind == KIND(CONCURRENT_KERNEL) && room >= sizeof(Kernel) && copy->name) copy->name = strdup(copy->name);
    buffer->used += room;
    if (busy_until > buffer->busy_until) buffer->busy_until = busy_until;
  } else {
    dropped++;
  }
  pthread_mutex_unlock(&lock);
}

#define WORK_FIELDS                                                                                      \
  .kind = work->kind, .start = stamp(work->start), .end = stamp(work->end), .deviceId = work->device,     \
  .contextId = work->context ?: 1 + work->device, .streamId = work->stream,                              \
  .correlationId = correlation,                                                                          \
  .graphId = work->graph, .graphNodeId = work->node, .channelID = work->stream % 4

static void record_work(struct work *work, uint32_t correlation) {
  if (work->is_untaken && is_prepared[work->graph]) return;
  if (has_instantiated && !work->graph && version >= 130000 && version < 130400)
    leaked = memset(malloc(24), 1, 24), sim_state.leaked_bytes += 32;
  uint64_t busy_until = work->is_untaken ? UINT64_MAX : work->exact ? 0 : work->end;
  Kernel kernel = {WORK_FIELDS, .channelType = CUPTI_CHANNEL_TYPE_COMPUTE, .name = work->name, .completed = busy_until,
                   .gridX = 264, .gridY = 2, .gridZ = 1, .blockX = 256, .blockY = 1, .blockZ = 1,
                   .registersPerThread = 64, .staticSharedMemory = 1024, .dynamicSharedMemory = 2048};
  CUpti_ActivityMemcpy6 copy = {WORK_FIELDS, .channelType = CUPTI_CHANNEL_TYPE_ASYNC_MEMCPY, .bytes = work->bytes,
                                .copyKind = CUPTI_ACTIVITY_MEMCPY_KIND_HTOD, .srcKind = CUPTI_ACTIVITY_MEMORY_KIND_PINNED,
                                .dstKind = CUPTI_ACTIVITY_MEMORY_KIND_DEVICE};
  CUpti_ActivityMemcpyPtoP4 peer = {WORK_FIELDS, .bytes = work->bytes, .copyKind = CUPTI_ACTIVITY_MEMCPY_KIND_PTOP,
                                    .srcKind = 3, .dstKind = 3, .srcDeviceId = work->device, .dstDeviceId = work->destination};
  CUpti_ActivityMemset4 fill = {WORK_FIELDS, .bytes = work->bytes, .value = work->value, .memoryKind = 3};
  void *records[] = {[KIND(CONCURRENT_KERNEL)] = &kernel, [KIND(MEMCPY)] = &copy, [KIND(MEMCPY2)] = &peer, [KIND(MEMSET)] = &fill};
  sim_record(records[work->kind], 0, busy_until);
}

static void overwrite_times(struct call *call) {
  uint64_t end = stamp(call->works[call->work_count - 1].end);
  pthread_mutex_lock(&lock);
  for (struct buffer *buffer = buffers; buffer < buffers + buffer_count; buffer++)
    for (size_t at = 0; at + sizeof(Kernel) <= buffer->used && buffer->data + at != (uint8_t *)buffer->unfinished;) {
      Kernel *kernel = (Kernel *)(buffer->data + at);
      if (kernel->kind == KIND(CONCURRENT_KERNEL) && kernel->correlationId == last_recorded_launch[call->graph]) kernel->end = end;
      at += size_of(kernel->kind);
    }
  pthread_mutex_unlock(&lock);
}

static void record_whole_graph(struct call *call) {
  if (!is_prepared_whole[call->graph] && version < 130300) raise(SIGSEGV);
  if (!is_prepared_whole[call->graph]) return;
  struct work *first = call->works, *last = first + call->work_count - 1;
  sim_record(&(CUpti_ActivityGraphTrace2){.kind = KIND(GRAPH_TRACE), .correlationId = call->correlation, .graphId = first->graph,
             .start = stamp(first->start), .end = stamp(last->end), .deviceId = first->device, .endDeviceId = last->device,
             .contextId = first->context ?: 1 + first->device, .endContextId = 1 + last->device,
             .streamId = call->parameters[1] >> 8}, 0, last->end);
}

static void call_back(uint32_t domain, uint32_t id, const void *data) {
  CUpti_CallbackFunc callback = subscriber;
  if (!callback || !id || !enabled[domain][id]) return;
  in_callback++;
  callback(NULL, domain, id, data);
  in_callback--;
}

void sim_graph_node(uint64_t node, uint64_t original) {
  CUpti_GraphData graph = {.node = (CUgraphNode)node, .originalNode = (CUgraphNode)original};
  call_back(CUPTI_CB_DOMAIN_RESOURCE, original ? CUPTI_CBID_RESOURCE_GRAPHNODE_CLONED : CUPTI_CBID_RESOURCE_GRAPHNODE_CREATED,
            &(CUpti_ResourceData){.resourceDescriptor = &graph});
}

void sim_instantiate(uint32_t graph) {
  is_prepared_whole[graph] = IS_ON(KIND(GRAPH_TRACE)), is_prepared[graph] = IS_ON(KIND(CONCURRENT_KERNEL));
  has_instantiated |= !!sim_interceptor;
  sim_graph_node((uint64_t)graph << 32, 1);
}

void sim_destroy_graph(uint32_t graph) {
  CUpti_GraphData data = {.graphExec = (CUgraphExec)(uintptr_t)graph};
  call_back(CUPTI_CB_DOMAIN_RESOURCE, CUPTI_CBID_RESOURCE_GRAPHEXEC_DESTROY_STARTING, &(CUpti_ResourceData){.resourceDescriptor = &data});
}

void sim_load_module(const char *cubin, size_t size) {
  CUpti_ModuleResourceData module = {.moduleId = 1, .cubinSize = size, .pCubin = cubin};
  call_back(CUPTI_CB_DOMAIN_RESOURCE, CUPTI_CBID_RESOURCE_MODULE_LOADED, &(CUpti_ResourceData){.resourceDescriptor = &module});
}

static void intercept(struct call *call, void (*body)(struct call *)) {
  uint64_t start = stamp(sim_clock(CLOCK_BOOTTIME)), scratch;
  uint32_t correlation = call->correlation = __atomic_add_fetch(&correlations, 1, __ATOMIC_RELAXED);
  CUpti_CallbackData data = {.callbackSite = CUPTI_API_ENTER, .functionParams = call->parameters, .contextUid = 1 + sim_current_device(),
                             .functionReturnValue = &call->status, .correlationData = &scratch, .correlationId = correlation};
  call_back(CUPTI_CB_DOMAIN_RUNTIME_API, call->runtime_id, &data);
  call_back(CUPTI_CB_DOMAIN_DRIVER_API, call->driver_id, &data);
  if (call->graph) was_launched_unrecorded[call->graph] = is_finalizing || !IS_ON(KIND(CONCURRENT_KERNEL));
  if (call->begins_capture || call->node) has_seen_capture = 1;
  if (call->node) sim_graph_node(call->node, 0);
  uint32_t kind = call->work_count ? call->works[0].kind : 0;
  int is_followed = kind == KIND(MEMCPY) && IS_ON(kind);
  if (kind == KIND(CONCURRENT_KERNEL) && IS_ON(kind) && spoiled_in == sim_state.finalized + 1) raise(SIGSEGV);
  body(call);
  if (is_followed && !IS_ON(kind)) spoiled_in = sim_state.finalized + 1;
  if (call->graph && call->work_count && IS_ON(KIND(CONCURRENT_KERNEL))) last_recorded_launch[call->graph] = correlation;
  else if (call->graph && call->work_count) overwrite_times(call);
  if (call->graph && has_whole_graphs) record_whole_graph(call);
  else for (uint32_t i = 0; i < call->work_count; i++) record_work(&call->works[i], correlation);
  if (call->preempted_for) sim_sleep_until(sim_clock(CLOCK_BOOTTIME) + call->preempted_for);
  if (call->sync_type)
    sim_record(&(CUpti_ActivitySynchronization2){.kind = KIND(SYNCHRONIZATION), .type = call->sync_type, .contextId = data.contextUid,
               .correlationId = correlation, .streamId = call->stream, .cudaEventId = call->event}, 0, 0);
  if (call->allocated)
    sim_record(&(CUpti_ActivityMemory4){.kind = KIND(MEMORY2), .memoryOperationType = call->allocated > 0 ? 1 : 2,
               .bytes = llabs(call->allocated), .address = call->address, .correlationId = correlation,
               .memoryKind = CUPTI_ACTIVITY_MEMORY_KIND_DEVICE, .timestamp = stamp(sim_clock(CLOCK_BOOTTIME))}, 0, 0);
  if (call->is_event_record)
    sim_record(&(CUpti_ActivityCudaEvent2){.kind = KIND(CUDA_EVENT), .correlationId = correlation, .streamId = call->stream,
               .eventId = call->event, .deviceTimestamp = event_timestamps ? start : 0}, 0, 0);
  CUpti_ActivityAPI api = {.kind = call->runtime_id ? KIND(RUNTIME) : KIND(DRIVER), .correlationId = correlation,
                           .cbid = call->runtime_id ? call->runtime_id : call->driver_id, .returnValue = call->status,
                           .start = start, .end = stamp(sim_clock(CLOCK_BOOTTIME))};
  if (IS_ON(api.kind)) api.threadId = system_thread_ids ? (uint32_t)gettid() : (uint32_t)pthread_self();
  sim_record(&api, 0, 0);
  data.callbackSite = CUPTI_API_EXIT;
  call_back(CUPTI_CB_DOMAIN_DRIVER_API, call->driver_id, &data);
  call_back(CUPTI_CB_DOMAIN_RUNTIME_API, call->runtime_id, &data);
}

/* Another tool, which like torch.profiler takes the buffers over without asking. Its
 * buffer is static, so that freeing it by mistake aborts. */
static void other_request(uint8_t **data, size_t *size, size_t *max_records) {
  static uint64_t buffer[8192];
  *data = (uint8_t *)buffer, *size = sizeof buffer, *max_records = 0;
}
static void other_complete(CUcontext c, uint32_t s, uint8_t *data, size_t size, size_t used) {
  (void)c, (void)s, (void)data, (void)size;
  sim_state.other_records += used / sizeof(Kernel);
}
void sim_other_tool(int brings_clock) {
  cuptiActivityRegisterCallbacks(other_request, other_complete);
  if (brings_clock) set_clock(wall_clock);
  cuptiActivityEnable(KIND(CONCURRENT_KERNEL));
}

__attribute__((constructor)) static void load(void) {
  version = getenv("SIM_VERSION") ? atoi(getenv("SIM_VERSION")) : CUPTI_API_VERSION;
  padding = getenv("SIM_PAD") ? atoi(getenv("SIM_PAD")) : 0;
  failing = getenv("SIM_FAIL");
  for (int reading = 0; reading < 5; reading++) {
    uint64_t wall = wall_clock(), lead = wall - sim_clock(CLOCK_BOOTTIME);
    if (lead > wall_lead) wall_lead = lead;
  }
}

static void wait_for_work(void) {
  sim_state.waits_for_work += sim_gpu.busy_until > sim_clock(CLOCK_BOOTTIME);
  sim_sleep_until(sim_gpu.busy_until);
}

static void attach(void) {
  if (sim_interceptor) return;
  pthread_mutex_lock(&sim_gpu.gate);
  wait_for_work();
  sim_state.attaches_in_a_change += sim_gpu.contexts_changing;
  sim_interceptor = intercept, sim_gpu.has_had_tool = 1;
  pthread_mutex_unlock(&sim_gpu.gate);
}

static CUptiResult switch_kind(CUpti_ActivityKind kind, int on) {
  if (on) attach();
  if (kind == KIND(MEMCPY2) && failing && !strcmp(failing, "CUPTI_ACTIVITY_KIND_MEMCPY2")) return CUPTI_ERROR_NOT_COMPATIBLE;
  if (kind == KIND(GRAPH_TRACE) && (on || version < 130500)) has_whole_graphs = on;
  return sim_state.kinds = (sim_state.kinds & ~(1ull << kind)) | (uint64_t)on << kind, 0;
}

CUptiResult cuptiGetVersion(uint32_t *out) { MAY_FAIL; return *out = version, 0; }
CUptiResult cuptiGetResultString(CUptiResult result, const char **text) { MAY_FAIL; return *text = result ? "CUPTI_ERROR" : "", 0; }
CUptiResult cuptiGetTimestamp(uint64_t *time) { MAY_FAIL; SOLE_ONLY; return *time = tool_clock ? tool_clock() : wall_clock(), 0; }
CUptiResult cuptiGetGraphNodeId(CUgraphNode node, uint64_t *id) { MAY_FAIL; return *id = (uint64_t)node, 0; }
CUptiResult cuptiGetGraphExecId(CUgraphExec graph, uint32_t *id) { MAY_FAIL; return *id = (uintptr_t)graph, 0; }
CUptiResult cuptiGetThreadIdType(CUpti_ActivityThreadIdType *type) { MAY_FAIL; return *type = system_thread_ids, 0; }
CUptiResult cuptiSetThreadIdType(CUpti_ActivityThreadIdType type) { MAY_FAIL; return system_thread_ids = type, 0; }
CUptiResult cuptiActivityEnableCudaEventDeviceTimestamps(uint8_t on) { MAY_FAIL; return event_timestamps = on, 0; }
CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) { MAY_FAIL; SOLE_ONLY; return has_had_sole_client = 1, switch_kind(kind, 1); }
CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind) { MAY_FAIL; SOLE_ONLY; return switch_kind(kind, 0); }

CUptiResult cuptiGetCallbackName(CUpti_CallbackDomain domain, uint32_t id, const char **name) {
  MAY_FAIL;
  return id < IDS && (*name = names[domain][id]) ? 0 : CUPTI_ERROR_INVALID_PARAMETER;
}

CUptiResult cuptiGetStreamIdEx(CUcontext context, CUstream stream, uint8_t per_thread, uint32_t *id) {
  MAY_FAIL;
  (void)context;
  return *id = stream ? (uintptr_t)stream >> 8 : per_thread ? 99 : 7, 0;
}

CUptiResult cuptiGetContextId(CUcontext context, uint32_t *id) {
  MAY_FAIL;
  return *id = (uintptr_t)context >> 8, (uintptr_t)context & 1 ? CUPTI_ERROR_INVALID_CONTEXT : 0;
}

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle *handle, CUpti_CallbackFunc callback, void *data) {
  MAY_FAIL;
  (void)data;
  if (sim_state.subscribed || sim_state.other_subscribers) return CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
  attach();
  /* CUPTI 13.0.85 allocates the subscriber's table, marks itself subscribed, and allocates a global
   * table. A thread that makes a graph crashes while that second call lasts. A block that is far
   * larger than asked for was allocated beforehand. */
  void *volatile subscribers_table = calloc(0x583, 4);
  void *volatile table = calloc(0x583, 4);
  sim_state.tables_allocated_late += malloc_usable_size(table) < 0x583 * 4 + 64;
  free(subscribers_table), free(table);
  *handle = (CUpti_SubscriberHandle)&sim_state;
  return subscriber = callback, sim_state.subscribed = 1, 0;
}

CUptiResult cuptiUnsubscribe(CUpti_SubscriberHandle handle) {
  MAY_FAIL;
  if (!handle || !sim_state.subscribed) abort();
  if (is_shared) sim_state.kinds = is_shared = 0, tool_clock = NULL, has_whole_graphs &= version >= 130500;
  return memset(enabled, 0, sizeof enabled), subscriber = NULL, sim_state.subscribed = 0;
}

CUptiResult cuptiEnableCallback(uint32_t on, CUpti_SubscriberHandle handle, CUpti_CallbackDomain domain, CUpti_CallbackId id) {
  MAY_FAIL;
  enabled[domain][id] = on && handle;
  while (domain == CUPTI_CB_DOMAIN_DRIVER_API && (sim_state.is_enabling_held = id == sim_state.held_callback)) usleep(1000);
  return 0;
}

CUptiResult cuptiEnableDomain(uint32_t on, CUpti_SubscriberHandle handle, CUpti_CallbackDomain domain) {
  MAY_FAIL;
  return memset(enabled[domain], on && handle, IDS), 0;
}

CUptiResult cuptiActivityRegisterTimestampCallback(CUpti_TimestampCallbackFunc clock) {
  MAY_FAIL;
  SOLE_ONLY;
  /* Registering a second time has been seen to put records in another clock. */
  set_clock(tool_clock == clock ? wall_clock : clock);
  return sim_state.clock_registrations++, 0;
}

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc on_request, CUpti_BuffersCallbackCompleteFunc on_complete) {
  MAY_FAIL;
  SOLE_ONLY;
  pthread_mutex_lock(&lock);
  request = on_request, complete = on_complete;
  return pthread_mutex_unlock(&lock);
}

void sim_hold_flushes(int hold) { holds_flushes = hold; }

CUptiResult cuptiActivityFlushAll(uint32_t flags) {
  MAY_FAIL;
  for (sim_state.flushes++; (sim_state.flushes_held = holds_flushes);) usleep(1000);
  pthread_mutex_lock(&lock);
  deliver(flags & CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
  /* As for a thread that was in the middle of a launch when records went off. */
  if (flags & CUPTI_ACTIVITY_FLAG_FLUSH_FORCED && getenv("SIM_STRAGGLER")) request(&(uint8_t *){0}, &(size_t){0}, &(size_t){0});
  /* Such a buffer can also stay the current one, and get the next session's records. */
  if (flags & CUPTI_ACTIVITY_FLAG_FLUSH_FORCED && getenv("SIM_OPEN_STRAGGLER")) open_buffer();
  return pthread_mutex_unlock(&lock);
}

CUptiResult cuptiActivityGetNextRecord(uint8_t *data, size_t used, CUpti_Activity **record) {
  MAY_FAIL;
  uint8_t *next = *record ? (uint8_t *)*record + size_of((*record)->kind) : data;
  if (next >= data + used) return CUPTI_ERROR_MAX_LIMIT_REACHED;
  return ((CUpti_Activity *)next)->kind == KIND(INVALID) ? CUPTI_ERROR_INVALID_KIND : (*record = (CUpti_Activity *)next, 0);
}

static CUptiResult take_dropped(size_t *count) {
  pthread_mutex_lock(&lock);
  *count = dropped, dropped = 0;
  return pthread_mutex_unlock(&lock);
}

CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext context, uint32_t stream, size_t *count) {
  MAY_FAIL;
  SOLE_ONLY;
  return (void)context, (void)stream, take_dropped(count);
}

CUptiResult cuptiFinalize(void) {
  MAY_FAIL;
  if (!failing && (sim_state.subscribed || sim_state.kinds)) abort();
  if (sim_gpu.contexts_changing || (has_seen_capture && memchr(sim_gpu.is_capturing, 1, SIM_HANDLES))) {
    pthread_sigmask(SIG_SETMASK, &(sigset_t){0}, NULL);
    raise(SIGSEGV);
  }
  is_finalizing = 1;
  wait_for_work();
  usleep(3000);
  for (int graph = 0; graph < SIM_HANDLES; graph++) sim_gpu.is_spoiled[graph] |= was_launched_unrecorded[graph] | is_prepared_whole[graph];
  sim_interceptor = NULL, is_finalizing = has_seen_capture = system_thread_ids = 0;
  sim_state.other_subscribers = has_whole_graphs = has_had_sole_client = 0;
  if (version < 130500) tool_clock = NULL, dropped = 1;
  sim_state.finalized_in_callback += in_callback > 0;
  return sim_state.finalized++, 0;
}

#if CUPTI_API_VERSION >= 130300
#include "cupti_sharing.c"
#endif

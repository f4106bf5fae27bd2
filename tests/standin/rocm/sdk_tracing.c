/* The stand-in rocprofiler-sdk's contexts, and its wrappers around the runtimes' tables. */
#include "sdk.h"

typedef rocprofiler_callback_tracing_record_t Record;
typedef void (*Callback)(Record, rocprofiler_user_data_t *, void *);
typedef int (*OnTagRequest)(uint64_t, uint64_t, uint32_t, uint32_t, uint64_t, rocprofiler_user_data_t *, void *);
enum { CPU = 500, GPU = 600, MAX_GPUS = 8, MAX_CONTEXTS = 8, KINDS = 16 };

/* hip/api_args.h: each function, and which of its eight-byte words of arguments is a stream. */
static const struct { const char *name; int stream; } functions[] = {
    {"hipGetDevice", -1},        {"hipSetDevice", -1},         {"hipLaunchKernel", 5},       {"hipMemcpyAsync", 4},
    {"hipGraphLaunch", 1},       {"hipEventRecord", 1},        {"hipStreamWaitEvent", 0},    {"hipStreamSynchronize", 0},
    {"hipEventSynchronize", -1}, {"hipDeviceSynchronize", -1}, {"hipLaunchKernelExC", -1},   {"hipDrvLaunchKernelEx", -1},
    {"hipDrvMemcpy3DAsync", 1},  {"hipExtLaunchMultiKernelMultiDevice", -1}, {"hipMalloc", -1}, {"hipFree", -1}};
#define FUNCTIONS (sizeof functions / sizeof *functions)

/* rccl/api_id.h, which ROCm 6.2 does not have. */
static const char *rccl_functions[] = {
    "ncclAllGather", "ncclAllReduce", "ncclAllToAll", "ncclAllToAllv", "ncclBroadcast", "ncclGather", "ncclReduce",
    "ncclReduceScatter", "ncclScatter", "ncclSend", "ncclRecv", "ncclRedOpCreatePreMulSum", "ncclRedOpDestroy",
    "ncclGroupStart", "ncclGroupEnd", "ncclGetVersion", "ncclGetUniqueId", "ncclCommInitRank", "ncclCommInitAll",
    "ncclCommInitRankConfig", "ncclCommFinalize", "ncclCommDestroy", "ncclCommAbort", "ncclCommSplit"};

static struct context {
  _Atomic int is_on;
  Callback callbacks[KINDS];
  uint32_t operations[KINDS], buffered, tagged;
  uint64_t buffer;
  OnTagRequest request_tag;
} contexts[MAX_CONTEXTS];
static int context_count;
static _Atomic uint64_t correlations, in_flight;
static _Thread_local uint64_t current_call;
static struct hip_table hip;
static struct hsa_table hsa;
static struct roctx_table roctx;
static struct rccl_table rccl;

static int number_in(const char *variable, int otherwise) { return getenv(variable) ? atoi(getenv(variable)) : otherwise; }

/* registration.cpp, rocprofiler_set_api_table: from SDK 1.3.2, tracing alone needs no intercept queues. */
static int interposes(void) { return SDK_VERSION >= 10302 && number_in("ROCPROFILER_QUEUE_INTERPOSITION", 1); }

/* hsa/queue_controller.cpp, context_needs_queue_interposition_tracing. */
static int is_consumer(const struct context *context) {
  return context->buffered >> ROCPROFILER_BUFFER_TRACING_KERNEL_DISPATCH & 1 || context->callbacks[ROCPROFILER_CALLBACK_TRACING_SCRATCH_MEMORY];
}

static int has_active_consumers(void) {
  for (int i = 0; i < context_count; i++)
    if (contexts[i].is_on && is_consumer(&contexts[i])) return 1;
  return 0;
}

/* hsa/queue_interposition.cpp, should_bypass_inline_intercept and resync_all_queue_shadow_states: the first consumer
 * to start and the last to stop change which write index a queue uses, and take no lock against the threads that
 * submit. This counts those changes on queues that are in use. Each of them can hang a real job. */
uint64_t sim_racing_switches;
static _Atomic int has_live_queues;

static void switch_context(uint64_t id, int is_on) {
  int had_consumers = has_active_consumers();
  contexts[id].is_on = is_on;
  sim_racing_switches += interposes() && has_live_queues && had_consumers != has_active_consumers();
}

int rocprofiler_create_context(uint64_t *id) { CONFIGURING; return *id = context_count++, 0; }
int rocprofiler_start_context(uint64_t id) {
  MAY_FAIL;
  if (fini_status) return LOCKED;
  switch_context(id, 1);
  return 0;
}

/* context/context.cpp, stop_context: one that is not on is not found. */
int rocprofiler_stop_context(uint64_t id) { MAY_FAIL; return contexts[id].is_on ? switch_context(id, 0), 0 : CONTEXT_NOT_FOUND; }

void stop_all_contexts(void) {
  for (int i = 0; i < context_count; i++) contexts[i].is_on = 0;
}

int sim_contexts_on(void) {
  int count = 0;
  for (int i = 0; i < context_count; i++) count += contexts[i].is_on;
  return count;
}

int rocprofiler_configure_buffer_tracing_service(uint64_t id, uint32_t kind, void *, size_t, uint64_t buffer) {
  CONFIGURING;
  return contexts[id].buffered |= 1 << kind, contexts[id].buffer = buffer, 0;
}

int rocprofiler_configure_callback_tracing_service(uint64_t id, uint32_t kind, uint32_t *operations, size_t count, Callback callback, void *) {
  CONFIGURING;
  if (contexts[id].callbacks[kind]) return ERROR;
  contexts[id].operations[kind] = count ? 0 : ~0u;
  while (count--) contexts[id].operations[kind] |= 1 << operations[count];
  return contexts[id].callbacks[kind] = callback, 0;
}

int rocprofiler_configure_external_correlation_id_request_service(uint64_t id, uint32_t *kinds, size_t count, OnTagRequest callback, void *) {
  CONFIGURING;
  while (count--) contexts[id].tagged |= 1 << kinds[count];
  return contexts[id].request_tag = callback, 0;
}

int rocprofiler_query_callback_tracing_kind_operation_name(uint32_t kind, uint32_t id, const char **name, uint64_t *) {
  if (kind == ROCPROFILER_CALLBACK_TRACING_RCCL_API)
    return ROCM >= 7 && id < sizeof rccl_functions / sizeof *rccl_functions ? (*name = rccl_functions[id], 0) : ERROR;
  return id < FUNCTIONS ? (*name = functions[id].name, 0) : ERROR;
}

/* agent.cpp: in the order of the kernel driver's nodes, so the CPUs come first. The variables that hide GPUs change
 * nothing here. With SIM_UUIDS, the driver has a `unique_id` for each GPU: 0xabc0, 0xabc1 and so on.
 * With SIM_PARTITIONS, the GPUs are the partitions of one card. They share its `unique_id`, and Linux's
 * kfd_topology_add_device (kfd_topology.c) puts their numbers in the function of their address. */
int rocprofiler_query_available_agents(int version, int (*callback)(int, const void **, size_t, void *), size_t size, void *data) {
  MAY_FAIL;
  rocprofiler_agent_v0_t agents[2 + MAX_GPUS];
  const void *list[2 + MAX_GPUS];
  int count = 2 + number_in("SIM_GPUS", 2);
  for (int i = 0; i < count; list[i] = &agents[i], i++)
    agents[i] = (rocprofiler_agent_v0_t){.size = sizeof *agents, .id = {i < 2 ? CPU + i : GPU + i - 2}, .cu_count = 256,
        .type = i < 2 ? ROCPROFILER_AGENT_TYPE_CPU : ROCPROFILER_AGENT_TYPE_GPU, .location_id = (i + 3) << 8,
        .wave_front_size = 64, .name = "gfx950", .product_name = i < 2 ? "A CPU" : "Stand-in Instinct"};
  for (int i = 2; i < count && getenv("SIM_UUIDS"); i++) memcpy(agents[i].uuid, (uint64_t[]){0xabc0 + i - 2, 0}, sizeof agents[i].uuid);
  for (int i = 3; i < count && getenv("SIM_PARTITIONS"); i++)
    agents[i].location_id = agents[2].location_id | (i - 2), memcpy(agents[i].uuid, agents[2].uuid, sizeof agents[i].uuid);
  return version != 1 || size > sizeof *agents ? ERROR : callback(version, list, count, data);
}

/* hip/hip.cpp, iterate_args: the addresses are those of a copy. */
int rocprofiler_iterate_callback_tracing_kind_operation_args(Record record,
    int (*visit)(uint32_t, uint32_t, uint32_t, void *, int, const char *, const char *, const char *, int, void *), int, void *data) {
  uint64_t copy[8];
  for (int i = 0; i < 8; i++)
    if (visit(record.kind, record.operation, i, &copy[i], 1, i == functions[record.operation].stream ? "P12ihipStream_t" : "Pv", "", "", 0, data)) break;
  return 0;
}

/* tracing/tracing.hpp, populate_contexts: the contexts that are on as a call begins see it end, and no others do. */
struct traced_call { Record record; int sees[MAX_CONTEXTS]; rocprofiler_user_data_t scratch[MAX_CONTEXTS]; };

static void call_back(struct traced_call *call, uint32_t phase) {
  call->record.phase = phase;
  for (int i = 0; i < context_count; i++)
    if (call->sees[i]) contexts[i].callbacks[call->record.kind](call->record, &call->scratch[i], NULL);
}

static void enter(struct traced_call *call, uint32_t kind, uint32_t operation, void *payload) {
  *call = (struct traced_call){.record = {.thread_id = gettid(), .correlation_id.internal = ++correlations, .kind = kind,
                                          .operation = operation, .payload = payload}};
  for (int i = 0; i < context_count; i++) call->sees[i] = contexts[i].is_on && contexts[i].operations[kind] >> operation & 1;
  call_back(call, ROCPROFILER_CALLBACK_PHASE_ENTER);
}

/* hip/hip.cpp, hip_api_impl::functor. */
static int call_hip(const struct hip_call *call) {
  uint64_t id = 0, payload[32] = {sizeof payload};
  while (strcmp(functions[id].name, call->name)) id++;
  memcpy(payload + 1, call->arguments, 64);
  struct traced_call traced;
  enter(&traced, ROCPROFILER_CALLBACK_TRACING_HIP_RUNTIME_API, id, payload);
  current_call = traced.record.correlation_id.internal;
  /* hip/api_args.h: the payload ends in a union of results, the largest of which has five ints. */
  payload[32 - 3] = hip.call(call);
  call_back(&traced, ROCPROFILER_CALLBACK_PHASE_EXIT);
  return payload[32 - 3];
}

/* marker/marker.cpp, roctx_api_impl::functor. */
static uint64_t call_roctx(uint32_t operation, uint64_t argument) {
  rocprofiler_callback_tracing_marker_api_data_t data = {.size = sizeof data, .args.words = {argument}};
  struct traced_call traced;
  enter(&traced, ROCPROFILER_CALLBACK_TRACING_MARKER_CORE_API, operation, &data);
  data.retval.roctx_range_id_t_retval = roctx.call(operation, argument);
  call_back(&traced, ROCPROFILER_CALLBACK_PHASE_EXIT);
  return data.retval.roctx_range_id_t_retval;
}

/* rccl/rccl.cpp, rccl_api_impl::functor. The largest arguments are those of ncclCommInitRankConfig. */
static int call_rccl(const char *name, const void *arguments, size_t size, int (*body)(void)) {
  struct { uint64_t size, args[19]; union { int result; const char *text; }; } data = {.size = sizeof data};
  uint32_t id = 0;
  while (strcmp(rccl_functions[id], name)) id++;
  memcpy(data.args, arguments, size);
  struct traced_call traced;
  enter(&traced, ROCPROFILER_CALLBACK_TRACING_RCCL_API, id, &data);
  data.result = rccl.call(name, arguments, size, body);
  call_back(&traced, ROCPROFILER_CALLBACK_PHASE_EXIT);
  return data.result;
}

/* code_object/code_object.cpp, executable_freeze: a kernel's name is announced once, to the contexts that are on. */
static void load_kernel(uint64_t id, const char *name) {
  rocprofiler_callback_tracing_code_object_kernel_symbol_register_data_t data = {.size = sizeof data, .kernel_id = id,
                                                                                 .kernel_name = name, .arch_vgpr_count = 24};
  struct traced_call traced;
  enter(&traced, ROCPROFILER_CALLBACK_TRACING_CODE_OBJECT, ROCPROFILER_CODE_OBJECT_DEVICE_KERNEL_SYMBOL_REGISTER, &data);
}

/* hsa/queue_interposition.cpp, get_async_signal_handler and async_signal_handler, before SDK 1.4.2: each traced kernel
 * holds a thread of a pool until it ends. The kernels of a collective end only together, so here it is fatal if traced
 * kernels run on more GPUs than there are threads. */
static _Atomic int running_on[MAX_GPUS];

static void hold_handler_thread(uint64_t gpu) {
  int threads = number_in("ROCPROFILER_ASYNC_SIGNAL_HANDLER_THREADS", number_in("GPU_MAX_HW_QUEUES", 4));
  running_on[gpu]++;
  for (int i = 0; i < MAX_GPUS; i++) threads -= running_on[i] > 0;
  if (threads < 0 && interposes() && SDK_VERSION < 10402) fatal("the signal handlers deadlock");
}

struct session { struct hip_work work; uint64_t call; int sees[MAX_CONTEXTS]; rocprofiler_user_data_t tags[MAX_CONTEXTS]; };

/* hsa/queue.cpp, AsyncSignalHandler, and hsa/async_copy.cpp, async_copy_handler: a record is made at completion, for
 * the contexts that were on at the launch. It names a queue, but no stream. */
static void complete(void *data) {
  struct session *session = data;
  const struct hip_work *work = &session->work;
  for (int i = 0; i < context_count; i++) {
    if (!session->sees[i]) continue;
#define COMMON(record, type) .size = sizeof record, .kind = type, .correlation_id = {session->call, session->tags[i]}, .start_timestamp = work->start, .end_timestamp = work->end
    rocprofiler_buffer_tracing_kernel_dispatch_record_t dispatch = {COMMON(dispatch, ROCPROFILER_BUFFER_TRACING_KERNEL_DISPATCH),
        .dispatch_info = {.agent_id = {GPU + work->gpu}, .queue_id = {work->queue}, .kernel_id = work->kernel, .group_segment_size = 512,
                          .private_segment_size = 16, .workgroup_size = {work->workgroup, 1, 1}, .grid_size = {work->threads, 1, 1}}};
    rocprofiler_buffer_tracing_memory_copy_record_t copy = {COMMON(copy, ROCPROFILER_BUFFER_TRACING_MEMORY_COPY), .bytes = 4096,
        .operation = ROCPROFILER_MEMORY_COPY_DEVICE_TO_HOST, .src_agent_id = {GPU + work->gpu}, .dst_agent_id = {CPU}};
    if (work->kernel) emplace(contexts[i].buffer, dispatch.kind, &dispatch, sizeof dispatch);
    else emplace(contexts[i].buffer, copy.kind, &copy, sizeof copy);
  }
  running_on[work->gpu] -= work->kernel != 0;
  free(session);
  in_flight--;
}

/* hsa/queue.cpp, WriteInterceptor, and hsa/async_copy.cpp, async_copy_impl. */
static void submit(const struct hip_work *work, void (*)(void *), void *) {
  uint32_t kind = work->kernel ? ROCPROFILER_BUFFER_TRACING_KERNEL_DISPATCH : ROCPROFILER_BUFFER_TRACING_MEMORY_COPY;
  struct session session = {.work = *work, .call = current_call};
  int is_seen = 0;
  for (int i = 0; i < context_count; i++) {
    is_seen |= session.sees[i] = contexts[i].is_on && contexts[i].buffered >> kind & 1;
    if (session.sees[i] && contexts[i].tagged >> kind & 1) contexts[i].request_tag(gettid(), i, kind, 0, current_call, &session.tags[i], NULL);
  }
  has_live_queues = 1;
  if (!is_seen) return;
  if (work->kernel) hold_handler_thread(work->gpu);
  in_flight++;
  hsa.submit(work, complete, memcpy(malloc(sizeof session), &session, sizeof session));
}

uint64_t sim_in_flight(void) { return in_flight; }

/* hsa/queue_controller.cpp, queue_controller_fini: with no time limit. */
void wait_for_queues(void) {
  while (in_flight) usleep(1000);
}

/* hsa/queue_controller.cpp, enable_queue_intercept: a context counts even if it is never started. */
static int needs_intercept_queues(void) {
  for (int i = 0; i < context_count; i++)
    if (is_consumer(&contexts[i])) return !interposes();
  return 0;
}

/* registration.cpp, rocprofiler_set_api_table. A table that comes again is restored first, so it is wrapped once. */
void wrap_table(int kind, void *table) {
  static int wrapped;
  if (wrapped & kind) return;
  wrapped |= kind;
  if (kind == HIP_TABLE) hip = *(struct hip_table *)table, *(struct hip_table *)table = (struct hip_table){call_hip};
  if (kind == HSA_TABLE) hsa = *(struct hsa_table *)table, *(struct hsa_table *)table = (struct hsa_table){submit, load_kernel, needs_intercept_queues()};
  if (kind == MARKER_TABLE) roctx = *(struct roctx_table *)table, *(struct roctx_table *)table = (struct roctx_table){call_roctx};
  if (kind == RCCL_TABLE && ROCM >= 7) rccl = *(struct rccl_table *)table, *(struct rccl_table *)table = (struct rccl_table){call_rccl};
}

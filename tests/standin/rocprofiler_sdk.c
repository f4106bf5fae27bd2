/* A stand-in for rocprofiler-sdk, and for the HIP runtime above it. Like the real one it
 * takes configuration only while a tool initialises, announces each kernel's name once,
 * knows queues but not streams, and delivers nothing after the tool's finalize.
 * SIM_FAIL names a function that fails. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "sim.h"
#ifdef REAL_HEADERS
#include REAL_HEADERS
#else
#include "rocprofiler_types.h"
#endif

typedef rocprofiler_callback_tracing_record_t Record;
typedef void (*Callback)(Record, rocprofiler_user_data_t *, void *);
typedef void (*OnRecords)(uint64_t, uint64_t, rocprofiler_record_header_t **, size_t, void *, uint64_t);
typedef int (*OnTagRequest)(uint64_t, uint64_t, uint32_t, uint32_t, uint64_t, rocprofiler_user_data_t *, void *);
enum { ERROR = 1, LOCKED = 16, CPU = 500, GPU = 600, CAPACITY = 16384 };

/* Each function, and which of its eight-byte arguments is the stream. */
static const struct { const char *name; int stream; } functions[] = {
    {"hipGetDevice", -1},        {"hipSetDevice", -1},        {"hipLaunchKernel", 6},       {"hipMemcpyAsync", 4},
    {"hipGraphLaunch", 1},       {"hipEventRecord", 1},       {"hipStreamWaitEvent", 0},    {"hipStreamSynchronize", 0},
    {"hipEventSynchronize", -1}, {"hipDeviceSynchronize", -1}};
#define FUNCTIONS (sizeof functions / sizeof *functions)

static struct context { int is_on; Callback callbacks[16]; uint32_t operations[16], buffered; OnTagRequest tag; } contexts[8];
static int context_count, is_initializing, is_finalized;
static rocprofiler_tool_configure_result_t *tool;
static OnRecords on_records;
static rocprofiler_record_header_t headers[CAPACITY], *pointers[CAPACITY];
static size_t header_count, dropped;
static uint64_t correlations;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
const char *sim_client_name;

#define MAY_FAIL if (getenv("SIM_FAIL") && !strcmp(getenv("SIM_FAIL"), __func__ + strlen("sim_"))) return ERROR
#define CONFIGURING MAY_FAIL; if (!is_initializing) return LOCKED
/* The real declarations, where they are there, have types of their own for plain numbers. */
#define API(name, ...) int sim_##name(__VA_ARGS__) __asm__("rocprofiler_" #name); int sim_##name(__VA_ARGS__)

API(create_context, uint64_t *id) { CONFIGURING; return *id = context_count++, 0; }
API(start_context, uint64_t id) { MAY_FAIL; return contexts[id].is_on = 1, 0; }
API(stop_context, uint64_t id) { MAY_FAIL; return contexts[id].is_on = 0; }

API(create_buffer, uint64_t, size_t, size_t, int policy, OnRecords callback, void *, uint64_t *id) {
  CONFIGURING;
  if (policy != 1) abort(); /* The lossless policy stalls the program. */
  return on_records = callback, *id = 1, 0;
}

API(configure_buffer_tracing_service, uint64_t id, uint32_t kind, void *, size_t, uint64_t) {
  CONFIGURING;
  return contexts[id].buffered |= 1 << kind, 0;
}

API(configure_callback_tracing_service, uint64_t id, uint32_t kind, uint32_t *operations, size_t count, Callback callback, void *) {
  CONFIGURING;
  if (contexts[id].callbacks[kind]) return ERROR;
  contexts[id].operations[kind] = count ? 0 : ~0u;
  while (count--) contexts[id].operations[kind] |= 1 << operations[count];
  return contexts[id].callbacks[kind] = callback, 0;
}

API(configure_external_correlation_id_request_service, uint64_t id, uint32_t *kinds, size_t count, OnTagRequest callback, void *) {
  CONFIGURING;
  if (count != 2 || kinds[0] != ROCPROFILER_EXTERNAL_CORRELATION_REQUEST_MEMORY_COPY ||
      kinds[1] != ROCPROFILER_EXTERNAL_CORRELATION_REQUEST_KERNEL_DISPATCH) return ERROR;
  return contexts[id].tag = callback, 0;
}

API(query_callback_tracing_kind_operation_name, uint32_t, uint32_t id, const char **name, uint64_t *) {
  MAY_FAIL;
  return id < FUNCTIONS ? (*name = functions[id].name, 0) : ERROR;
}

/* Two CPUs come first, as on real machines. */
API(query_available_agents, int version, int (*callback)(int, const void **, size_t, void *), size_t size, void *data) {
  MAY_FAIL;
  rocprofiler_agent_v0_t agents[4];
  const void *list[4];
  for (int i = 0; i < 4; list[i] = &agents[i], i++)
    agents[i] = (rocprofiler_agent_v0_t){.size = sizeof *agents, .id = {i < 2 ? CPU + i : GPU + i - 2}, .cu_count = 256,
        .type = i < 2 ? ROCPROFILER_AGENT_TYPE_CPU : ROCPROFILER_AGENT_TYPE_GPU, .location_id = (i + 3) << 8,
        .wave_front_size = 64, .name = "gfx950", .product_name = i < 2 ? "A CPU" : "Stand-in Instinct"};
  return version != 1 || size > sizeof *agents ? ERROR : callback(version, list, 4, data);
}

/* The addresses are those of a copy, as the real ones are. */
API(iterate_callback_tracing_kind_operation_args, Record record,
    int (*visit)(uint32_t, uint32_t, uint32_t, void *, int, const char *, const char *, const char *, int, void *), int, void *data) {
  MAY_FAIL;
  uint64_t copy[8];
  for (int i = 0; i < 8; i++)
    if (visit(record.kind, record.operation, i, &copy[i], 1, i == functions[record.operation].stream ? "P12ihipStream_t" : "Pv", "", "", 0, data)) break;
  return 0;
}

API(flush_buffer, uint64_t) {
  MAY_FAIL;
  if (is_finalized) return ERROR;
  pthread_mutex_lock(&lock);
  if (header_count || dropped) on_records(0, 1, pointers, header_count, NULL, dropped);
  while (header_count) free(headers[--header_count].payload);
  dropped = 0;
  return pthread_mutex_unlock(&lock);
}

static void call_back(uint32_t kind, uint32_t operation, uint32_t phase, void *payload, uint64_t correlation, rocprofiler_user_data_t *scratch) {
  for (struct context *context = contexts; context < contexts + context_count; context++, scratch++) {
    /* A context that saw a call begin sees it end, and no other does. */
    int sees = phase == ROCPROFILER_CALLBACK_PHASE_ENTER ? context->is_on : scratch[8].value != 0;
    if (!(scratch[8].value = sees && context->callbacks[kind] && context->operations[kind] >> operation & 1)) continue;
    context->callbacks[kind]((Record){.thread_id = gettid(), .correlation_id.internal = correlation, .kind = kind,
                                      .operation = operation, .phase = phase, .payload = payload}, scratch, NULL);
  }
}

static void emit(uint32_t kind, rocprofiler_user_data_t *tag, uint64_t correlation, const void *record, size_t size) {
  for (struct context *context = contexts; context < contexts + context_count; context++) {
    if (!context->is_on || !(context->buffered >> kind & 1)) continue;
    if (context->tag) context->tag(gettid(), 0, kind, 0, correlation, tag, NULL);
    pthread_mutex_lock(&lock);
    if (header_count == CAPACITY) {
      dropped++;
    } else {
      pointers[header_count] = &headers[header_count];
      headers[header_count++] = (rocprofiler_record_header_t){.category = ROCPROFILER_BUFFER_CATEGORY_TRACING, .kind = kind,
                                                              .payload = memcpy(malloc(size), record, size)};
    }
    pthread_mutex_unlock(&lock);
  }
}

/* A dispatch, or with a kernel of 0 a copy to the host. hip.py mirrors this. */
struct hip_work { uint64_t kernel, queue, gpu, start, end, threads, workgroup; };

void sim_hip(const char *name, const uint64_t *arguments, const struct hip_work *works, size_t count) {
  uint32_t id = 0;
  while (strcmp(functions[id].name, name)) id++;
  uint64_t payload[32] = {sizeof payload}, correlation = __atomic_add_fetch(&correlations, 1, __ATOMIC_RELAXED);
  rocprofiler_user_data_t scratch[16] = {0};
  memcpy(payload + 1, arguments, 64);
  call_back(ROCPROFILER_CALLBACK_TRACING_HIP_RUNTIME_API, id, ROCPROFILER_CALLBACK_PHASE_ENTER, payload, correlation, scratch);
  for (const struct hip_work *work = works; work < works + count; work++) {
#define COMMON(record, type) .size = sizeof record, .kind = type, .correlation_id.internal = correlation, .start_timestamp = work->start, .end_timestamp = work->end
    rocprofiler_buffer_tracing_kernel_dispatch_record_t dispatch = {COMMON(dispatch, ROCPROFILER_BUFFER_TRACING_KERNEL_DISPATCH),
        .dispatch_info = {.agent_id = {GPU + work->gpu}, .queue_id = {work->queue}, .kernel_id = work->kernel, .group_segment_size = 512,
                          .private_segment_size = 16, .workgroup_size = {work->workgroup, 1, 1}, .grid_size = {work->threads, 1, 1}}};
    rocprofiler_buffer_tracing_memory_copy_record_t copy = {COMMON(copy, ROCPROFILER_BUFFER_TRACING_MEMORY_COPY), .bytes = 4096,
        .operation = ROCPROFILER_MEMORY_COPY_DEVICE_TO_HOST, .src_agent_id = {GPU + work->gpu}, .dst_agent_id = {CPU}};
    if (work->kernel) emit(dispatch.kind, &dispatch.correlation_id.external, correlation, &dispatch, sizeof dispatch);
    else emit(copy.kind, &copy.correlation_id.external, correlation, &copy, sizeof copy);
  }
  call_back(ROCPROFILER_CALLBACK_TRACING_HIP_RUNTIME_API, id, ROCPROFILER_CALLBACK_PHASE_EXIT, payload, correlation, scratch);
}

void sim_roctx(uint32_t operation, uint64_t argument, uint64_t result) {
  rocprofiler_callback_tracing_marker_api_data_t data = {.size = sizeof data};
  rocprofiler_user_data_t scratch[16] = {0};
  memcpy(&data.args, &argument, sizeof argument);
  call_back(ROCPROFILER_CALLBACK_TRACING_MARKER_CORE_API, operation, ROCPROFILER_CALLBACK_PHASE_ENTER, &data, 0, scratch);
  data.retval.roctx_range_id_t_retval = result;
  call_back(ROCPROFILER_CALLBACK_TRACING_MARKER_CORE_API, operation, ROCPROFILER_CALLBACK_PHASE_EXIT, &data, 0, scratch);
}

void sim_load_kernel(uint64_t id, const char *name) {
  rocprofiler_callback_tracing_code_object_kernel_symbol_register_data_t data = {.size = sizeof data, .kernel_id = id,
                                                                                 .kernel_name = name, .arch_vgpr_count = 24};
  call_back(ROCPROFILER_CALLBACK_TRACING_CODE_OBJECT, ROCPROFILER_CODE_OBJECT_DEVICE_KERNEL_SYMBOL_REGISTER,
            ROCPROFILER_CALLBACK_PHASE_ENTER, &data, 0, (rocprofiler_user_data_t[16]){0});
}

size_t sim_buffered(void) { return __atomic_load_n(&header_count, __ATOMIC_RELAXED); }
int sim_contexts_on(void) { return contexts[0].is_on + contexts[1].is_on; }
static void finalize(void) { tool->finalize(tool->tool_data), is_finalized = 1; }

/* What the SDK does as HIP starts. A listed library that is no tool is fatal. */
void sim_start(void) {
  char *list = getenv("ROCP_TOOL_LIBRARIES");
  if (!list) return;
  rocprofiler_tool_configure_result_t *(*configure)(uint32_t, const char *, uint32_t, rocprofiler_client_id_t *) =
      dlsym(dlopen(strtok(strdup(list), ":"), RTLD_NOW), "rocprofiler_configure");
  rocprofiler_client_id_t client = {.handle = 1};
  if (!(tool = configure(ROCM >= 7 ? 10000 : 400, ROCM >= 7 ? "1.0.0" : "0.4.0", 0, &client))) return;
  sim_client_name = client.name;
  is_initializing = 1;
  tool->initialize(NULL, tool->tool_data);
  is_initializing = 0;
  atexit(finalize);
}

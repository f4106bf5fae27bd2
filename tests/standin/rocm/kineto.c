/* A stand-in for the profiler in libtorch_cpu, after Kineto's RocprofLogger.cpp. It only counts kernels.
 * PyTorch's wheels export its rocprofiler_configure. With -DHIDDEN it is as in builds that hide it. */
#include "sdk.h"

int rocprofiler_is_initialized(int *), rocprofiler_force_configure(Configure), rocprofiler_create_context(uint64_t *),
    rocprofiler_start_context(uint64_t), rocprofiler_stop_context(uint64_t), rocprofiler_flush_buffer(uint64_t),
    rocprofiler_create_buffer(uint64_t, size_t, size_t, int, OnRecords, void *, uint64_t *),
    rocprofiler_configure_buffer_tracing_service(uint64_t, uint32_t, void *, size_t, uint64_t);

static uint64_t context, buffer, kernels, is_configured;

static void count(uint64_t, uint64_t, rocprofiler_record_header_t **, size_t count, void *, uint64_t) { kernels += count; }

/* RocprofLogger::toolInit. */
static int initialize(void (*)(rocprofiler_client_id_t), void *) {
  rocprofiler_create_context(&context);
  rocprofiler_create_buffer(context, 0x40000, 0x20000, 2, count, NULL, &buffer);
  rocprofiler_configure_buffer_tracing_service(context, ROCPROFILER_BUFFER_TRACING_KERNEL_DISPATCH, NULL, 0, buffer);
  return is_configured = 1, 0;
}

#ifdef HIDDEN
static
#endif
rocprofiler_tool_configure_result_t *rocprofiler_configure(uint32_t, const char *, uint32_t, rocprofiler_client_id_t *id) {
  static rocprofiler_tool_configure_result_t tool = {.size = sizeof tool, .initialize = initialize};
  return id->name = "kineto", &tool;
}

/* RocprofLogger::ensureRegistered: it takes an SDK that has started to have found it. */
void ensure_registered(void) {
  int status;
  rocprofiler_is_initialized(&status);
  if (status == 0) rocprofiler_force_configure(rocprofiler_configure);
}

/* The `setup` of the SDK's samples, for a tool that counts on being accepted at any time. */
int force_configure(void) { return rocprofiler_force_configure(rocprofiler_configure); }

void start_logging(void) {
  ensure_registered();
  kernels = 0;
  if (is_configured) rocprofiler_start_context(context);
}

uint64_t stop_logging(void) {
  if (is_configured) rocprofiler_flush_buffer(buffer), rocprofiler_stop_context(context);
  return kernels;
}

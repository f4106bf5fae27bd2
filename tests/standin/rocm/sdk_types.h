/* The types of rocprofiler-sdk that the stand-in needs, after fwd.h, registration.h, agent.h, buffer_tracing.h and
 * callback_tracing.h. Runs of fields that it never names are padding. */
#include <stddef.h>
#include <stdint.h>

typedef struct { uint64_t handle; } rocprofiler_context_id_t, rocprofiler_buffer_id_t, rocprofiler_agent_id_t, rocprofiler_queue_id_t;
typedef union { uint64_t value; void *ptr; } rocprofiler_user_data_t;
typedef struct { uint32_t x, y, z; } rocprofiler_dim3_t;
typedef struct { uint64_t internal; rocprofiler_user_data_t external; } async_correlation_t;
typedef struct { uint32_t category, kind; void *payload; } rocprofiler_record_header_t;

enum {
  ROCPROFILER_CALLBACK_TRACING_HIP_RUNTIME_API = 5, ROCPROFILER_CALLBACK_TRACING_MARKER_CORE_API = 7,
  ROCPROFILER_CALLBACK_TRACING_CODE_OBJECT = 10, ROCPROFILER_CODE_OBJECT_DEVICE_KERNEL_SYMBOL_REGISTER = 2,
  ROCPROFILER_CALLBACK_TRACING_SCRATCH_MEMORY = 11, ROCPROFILER_CALLBACK_TRACING_RCCL_API = 14,
  ROCPROFILER_BUFFER_TRACING_MEMORY_COPY = 10, ROCPROFILER_BUFFER_TRACING_KERNEL_DISPATCH = 11,
  ROCPROFILER_CALLBACK_PHASE_ENTER = 1, ROCPROFILER_CALLBACK_PHASE_EXIT = 2, ROCPROFILER_BUFFER_CATEGORY_TRACING = 1,
  ROCPROFILER_AGENT_TYPE_CPU = 1, ROCPROFILER_AGENT_TYPE_GPU = 2, ROCPROFILER_MEMORY_COPY_DEVICE_TO_HOST = 3,
};

typedef struct {
  rocprofiler_context_id_t context_id;
  uint64_t thread_id;
  struct {
    uint64_t internal;
    rocprofiler_user_data_t external;
#if ROCM >= 7
    uint64_t ancestor;
#endif
  } correlation_id;
  uint32_t kind, operation, phase;
  void *payload;
} rocprofiler_callback_tracing_record_t;

typedef struct {
#if ROCM >= 7
  size_t size;
#endif
  const char *name;
  uint32_t handle;
} rocprofiler_client_id_t;

typedef struct {
  size_t size;
  int (*initialize)(void (*)(rocprofiler_client_id_t), void *);
  void (*finalize)(void *);
  void *tool_data;
} rocprofiler_tool_configure_result_t;

#define RECORD_START uint64_t size; uint32_t kind, operation; async_correlation_t correlation_id; uint64_t thread_id, start_timestamp, end_timestamp

typedef struct {
  RECORD_START;
  struct {
    uint64_t size;
    rocprofiler_agent_id_t agent_id;
    rocprofiler_queue_id_t queue_id;
    uint64_t kernel_id, dispatch_id;
    uint32_t private_segment_size, group_segment_size;
    rocprofiler_dim3_t workgroup_size, grid_size;
    uint8_t padding[56];
  } dispatch_info;
} rocprofiler_buffer_tracing_kernel_dispatch_record_t;

typedef struct {
  RECORD_START;
  rocprofiler_agent_id_t dst_agent_id, src_agent_id;
  uint64_t bytes, padding[ROCM >= 7 ? 2 : 0];
} rocprofiler_buffer_tracing_memory_copy_record_t;

typedef struct {
  uint64_t size, kernel_id, code_object_id;
  const char *kernel_name;
  uint32_t padding[7], arch_vgpr_count, more_padding[ROCM >= 7 ? 6 : 2];
} rocprofiler_callback_tracing_code_object_kernel_symbol_register_data_t;

typedef struct {
  uint64_t size;
  union { uint64_t words[2]; } args;
  union { uint64_t roctx_range_id_t_retval; } retval;
} rocprofiler_callback_tracing_marker_api_data_t;

typedef struct {
  uint64_t size;
  rocprofiler_agent_id_t id;
  uint32_t type, padding[11], wave_front_size, num_xcc, cu_count, more_padding[8], location_id, domain, most_padding[33];
  const char *name, *vendor_name, *product_name;
  uint64_t last_padding[3], uuid[ROCM >= 7 ? 2 : 0];
} rocprofiler_agent_v0_t;

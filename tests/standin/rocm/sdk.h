/* What the parts of the stand-in rocprofiler-sdk share. SIM_FAIL names a function that fails. */
#include "tables.h"
#include "sdk_types.h"

typedef rocprofiler_tool_configure_result_t *(*Configure)(uint32_t, const char *, uint32_t, rocprofiler_client_id_t *);
typedef void (*OnRecords)(uint64_t, uint64_t, rocprofiler_record_header_t **, size_t, void *, uint64_t);
enum { ERROR = 1, CONTEXT_NOT_FOUND = 2, LOCKED = ROCM >= 7 ? 16 : 15 };
enum { HSA_TABLE = 1, HIP_TABLE = 2, COMPILER_TABLE = 4, MARKER_TABLE = 8, RCCL_TABLE = 64 };

#define MAY_FAIL if (getenv("SIM_FAIL") && !strcmp(getenv("SIM_FAIL"), __func__ + strlen("rocprofiler_"))) return ERROR
/* Every configuring function starts so, as rocprofiler_create_context in context.cpp does. */
#define CONFIGURING MAY_FAIL; if (init_status != -1) return LOCKED

#pragma GCC visibility push(hidden)
/* -1 while it is going on, and 1 afterwards. */
extern int init_status, fini_status;
void wrap_table(int kind, void *table);
void wait_for_queues(void);
void stop_all_contexts(void);
void emplace(uint64_t buffer, uint32_t kind, const void *record, size_t size);
#pragma GCC visibility pop

/* A stand-in for librocprofiler-register, after rocprofiler_register.cpp. */
#include "tables.h"

typedef int (*SetApiTable)(const char *, uint64_t, uint64_t, void **, uint64_t);
enum { SUCCESS, NO_TOOLS, ROCPROFILER_ERROR = 6 };

static int is_set(const char *variable) { return getenv(variable) && *getenv(variable); }

/* rocp_load_rocprofiler_lib: an entry point that the process has, else the library by its unversioned name. */
static SetApiTable load_sdk(void) {
  SetApiTable found = dlsym(RTLD_DEFAULT, "rocprofiler_set_api_table");
  if (found) return found;
  const char *name = is_set("ROCPROFILER_REGISTER_LIBRARY") ? getenv("ROCPROFILER_REGISTER_LIBRARY") : "librocprofiler-sdk.so";
  void *sdk = dlopen(name, RTLD_GLOBAL | RTLD_LAZY);
  return sdk ? dlsym(sdk, "rocprofiler_set_api_table") : NULL;
}

/* rocp_reg_scan_for_tools: any sign of a tool makes the SDK a must. */
int rocprofiler_register_library_api_table(const char *name, void *, uint32_t version, void **tables, uint64_t count, uint64_t *) {
  if (!dlsym(RTLD_DEFAULT, "rocprofiler_configure") && !is_set("ROCP_TOOL_LIBRARIES") &&
      !is_set("ROCPROFILER_REGISTER_LIBRARY") && !is_set("ROCPROFILER_REGISTER_FORCE_LOAD"))
    return NO_TOOLS;
  SetApiTable set_api_table = load_sdk();
  if (!set_api_table) fatal("rocprofiler_set_api_table not found");
  return set_api_table(name, version, 0, tables, count) ? ROCPROFILER_ERROR : SUCCESS;
}

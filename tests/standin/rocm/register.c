/* A stand-in for librocprofiler-register, after rocprofiler_register.cpp. */
#include "tables.h"

typedef int (*SetApiTable)(const char *, uint64_t, uint64_t, void **, uint64_t);
enum { SUCCESS, NO_TOOLS, ROCPROFILER_ERROR = 6 };

void *rocprofiler_configure(void) __attribute__((weak));

/* rocp_add_registered_library_api_table. */
static struct registered { const char *name; uint32_t version; void *table; } registered[8];
static int registered_count;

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
static int propagate(struct registered *library) {
  if (!rocprofiler_configure && !dlsym(RTLD_DEFAULT, "rocprofiler_configure") && !is_set("ROCP_TOOL_LIBRARIES") &&
      !is_set("ROCPROFILER_REGISTER_LIBRARY") && !is_set("ROCPROFILER_REGISTER_FORCE_LOAD"))
    return NO_TOOLS;
  SetApiTable set_api_table = load_sdk();
  if (!set_api_table) fatal("rocprofiler_set_api_table not found");
  return set_api_table(library->name, library->version, 0, &library->table, 1) ? ROCPROFILER_ERROR : SUCCESS;
}

int rocprofiler_register_library_api_table(const char *name, void *, uint32_t version, void **tables, uint64_t, uint64_t *) {
  struct registered *library = &registered[registered_count++];
  *library = (struct registered){name, version, *tables};
  return propagate(library);
}

/* rocp_invoke_registrations: it hands all tables out again, and stops at the first that is not accepted. */
int rocprofiler_register_invoke_all_registrations(void) {
  for (int i = 0; i < registered_count; i++)
    if (propagate(&registered[i]) == ROCPROFILER_ERROR) return ROCPROFILER_ERROR;
  return SUCCESS;
}

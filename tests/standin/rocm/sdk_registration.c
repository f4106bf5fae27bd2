/* How the stand-in rocprofiler-sdk finds, starts and ends its tools, after registration.cpp. */
#include "sdk.h"

#include <link.h>

typedef void (*OnTable)(int, uint64_t, uint64_t, void **, uint64_t, void *);

int init_status, fini_status;
static Configure forced;
rocprofiler_tool_configure_result_t *rocprofiler_configure(uint32_t, const char *, uint32_t, rocprofiler_client_id_t *) __attribute__((weak));
static struct client { Configure configure; rocprofiler_tool_configure_result_t *tool; } clients[8];
static struct { OnTable callback; int kinds; } watchers[8];
static int client_count, watcher_count;
/* In the order in which they were configured. */
char sim_clients[256];
/* elf_utils.cpp, read: SDK 1.0 parses all of each file that it searches, which takes seconds for PyTorch's. */
uint64_t sim_files_parsed;

/* rocprofiler.cpp. */
int rocprofiler_get_version(uint32_t *major, uint32_t *minor, uint32_t *patch) {
  return *major = SDK_VERSION / 10000, *minor = SDK_VERSION / 100 % 100, *patch = SDK_VERSION % 100, 0;
}

static void add_client(Configure configure) {
  for (int i = 0; i < client_count; i++)
    if (clients[i].configure == configure) return;
  if (configure) clients[client_count++].configure = configure;
}

static Configure add_library(const char *path) {
  void *library = dlopen(path, RTLD_LAZY);
  if (!library) fatal("[ROCP_TOOL_LIBRARIES] error dlopening");
  Configure configure = dlsym(library, "rocprofiler_configure");
  return add_client(configure), configure;
}

/* find_clients. Of a list it loses what follows the last colon. It looks through all loaded libraries only if one
 * of them has made the symbol global. */
static void find_clients(void) {
  add_client(forced);
  char *list = strdup(getenv("ROCP_TOOL_LIBRARIES") ?: ""), *last_colon = strrchr(list, ':');
  if (last_colon) *last_colon = 0;
  for (char *path = strtok(list, ":"); path; path = strtok(NULL, ":"))
    if (!add_library(path) && ROCM < 7) fatal("[ROCP_TOOL_LIBRARIES] did not contain rocprofiler_configure symbol");
  add_client(rocprofiler_configure);
  Configure global = dlsym(RTLD_DEFAULT, "rocprofiler_configure");
  add_client(global);
  for (struct link_map *loaded = _r_debug.r_map; global && loaded; loaded = loaded->l_next)
    if (*loaded->l_name == '/') sim_files_parsed++, add_library(loaded->l_name);
}

/* finalize and invoke_client_finalizer: the queues drain, the contexts stop, and then the tools are told. */
static void finalize(void) {
  fini_status = -1;
  wait_for_queues();
  stop_all_contexts();
  for (struct client *client = clients; client < clients + client_count; client++)
    if (client->tool && client->tool->finalize) client->tool->finalize(client->tool->tool_data);
  fini_status = 1;
}

static void configure_and_initialize(struct client *first) {
  init_status = -1;
  for (struct client *client = first; client < clients + client_count; client++) {
    rocprofiler_client_id_t id = {.name = "unnamed"};
    client->tool = client->configure(SDK_VERSION, "the version as text", client - clients, &id);
    if (client->tool) strcat(strcat(sim_clients, id.name), " ");
  }
  for (struct client *client = first; client < clients + client_count; client++)
    if (client->tool) client->tool->initialize(NULL, client->tool->tool_data);
  init_status = 1;
}

/* set_rocprofiler_register_library, in SDK 1.3: it names the file that has the address of rocprofiler_set_api_table.
 * That is a preloaded library's, unless the SDK is linked to bind its own functions. */
static void name_this_library(void) {
  Dl_info found;
  if (SDK_VERSION >= 10300 && dladdr(dlsym(dlopen(NULL, RTLD_LAZY), "rocprofiler_set_api_table"), &found))
    setenv("ROCPROFILER_REGISTER_LIBRARY", found.dli_fname, 0);
}

/* initialize: once, and so never again in a forked child. */
static void initialize(void) {
  if (init_status) return;
  init_status = -1;
  name_this_library();
  atexit(finalize);
  find_clients();
  configure_and_initialize(clients);
}

int rocprofiler_is_initialized(int *status) { return *status = init_status, 0; }

/* late::invoke_register_propagation, from SDK 1.3.0. */
static int propagate(void) {
  void *library = SDK_VERSION >= 10300 ? dlopen("librocprofiler-register.so.0", RTLD_NOLOAD | RTLD_LAZY) : NULL;
  int (*invoke_all)(void) = library ? dlsym(library, "rocprofiler_register_invoke_all_registrations") : NULL;
  return invoke_all && invoke_all() ? ERROR : 0;
}

/* From SDK 1.3.2, a tool can join an SDK that has started. No libraries are searched then. */
int rocprofiler_force_configure(Configure configure) {
  if (init_status > 0 && SDK_VERSION >= 10302) {
    struct client *added = clients + client_count;
    add_client(configure);
    configure_and_initialize(added);
    return propagate();
  }
  if (init_status) return LOCKED;
  setenv("ROCPROFILER_REGISTER_FORCE_LOAD", "1", 1);
  forced = configure;
  return initialize(), propagate(), 0;
}

/* intercept_table.cpp. */
int rocprofiler_at_intercept_table_registration(OnTable callback, int kinds, void *) {
  CONFIGURING;
  watchers[watcher_count].callback = callback, watchers[watcher_count++].kinds = kinds;
  return 0;
}

int rocprofiler_set_api_table(const char *name, uint64_t version, uint64_t instance, void **tables, uint64_t count) {
  initialize();
  int kind = !strcmp(name, "hsa") ? HSA_TABLE : !strcmp(name, "hip") ? HIP_TABLE : !strcmp(name, "roctx") ? MARKER_TABLE
           : !strcmp(name, "rccl") ? RCCL_TABLE : COMPILER_TABLE;
  wrap_table(kind, *tables);
  for (int i = 0; i < watcher_count; i++)
    if (watchers[i].kinds & kind) watchers[i].callback(kind, version, instance, tables, count, NULL);
  return 0;
}

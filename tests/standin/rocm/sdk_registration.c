/* How the stand-in rocprofiler-sdk finds, starts and ends its tools, after registration.cpp. */
#include "sdk.h"

#include <link.h>

typedef void (*OnTable)(int, uint64_t, uint64_t, void **, uint64_t, void *);

int init_status, fini_status;
static Configure forced;
static struct client { Configure configure; rocprofiler_tool_configure_result_t *tool; } clients[8];
static struct { OnTable callback; int kinds; } watchers[8];
static int client_count, watcher_count;
/* In the order in which they were configured. */
char sim_clients[256];

static void add_client(Configure configure) {
  for (int i = 0; i < client_count; i++)
    if (clients[i].configure == configure) return;
  if (configure) clients[client_count++].configure = configure;
}

static void add_library(const char *path) {
  void *library = dlopen(path, RTLD_LAZY);
  if (!library) fatal("[ROCP_TOOL_LIBRARIES] error dlopening");
  add_client(dlsym(library, "rocprofiler_configure"));
}

/* find_clients. Of a list it loses what follows the last colon. It looks through all loaded libraries only if one
 * of them has made the symbol global. */
static void find_clients(void) {
  add_client(forced);
  char *list = strdup(getenv("ROCP_TOOL_LIBRARIES") ?: ""), *last_colon = strrchr(list, ':');
  if (last_colon) *last_colon = 0;
  for (char *path = strtok(list, ":"); path; path = strtok(NULL, ":")) add_library(path);
  Configure global = dlsym(RTLD_DEFAULT, "rocprofiler_configure");
  add_client(global);
  for (struct link_map *loaded = _r_debug.r_map; global && loaded; loaded = loaded->l_next)
    if (*loaded->l_name == '/') add_library(loaded->l_name);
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

/* initialize: once, and so never again in a forked child. */
static void initialize(void) {
  if (init_status) return;
  init_status = -1;
  atexit(finalize);
  find_clients();
  for (struct client *client = clients; client < clients + client_count; client++) {
    rocprofiler_client_id_t id = {.name = "unnamed"};
    client->tool = client->configure(ROCM >= 7 ? 10000 : 400, ROCM >= 7 ? "1.0.0" : "0.4.0", client - clients, &id);
    if (client->tool) strcat(strcat(sim_clients, id.name), " ");
  }
  for (struct client *client = clients; client < clients + client_count; client++)
    if (client->tool) client->tool->initialize(NULL, client->tool->tool_data);
  init_status = 1;
}

int rocprofiler_is_initialized(int *status) { return *status = init_status, 0; }

int rocprofiler_force_configure(Configure configure) {
  if (init_status) return LOCKED;
  setenv("ROCPROFILER_REGISTER_FORCE_LOAD", "1", 1);
  forced = configure;
  return initialize(), 0;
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

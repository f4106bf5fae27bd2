/* A stand-in for librccl, after api_trace.cc: it registers its table at its first use. Its functions' bodies are
 * the test's. */
#include "tables.h"

struct communicator { int rank, size; };

static int call(const char *, const void *, size_t, int (*body)(void)) { return body(); }
static struct rccl_table table = {call};
static void register_rccl(void) { register_table("rccl", &table); }

int sim_rccl(const char *name, const void *arguments, size_t size, int (*body)(void)) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, register_rccl);
  return table.call(name, arguments, size, body);
}

int ncclCommUserRank(struct communicator *communicator, int *rank) { return *rank = communicator->rank, 0; }
int ncclCommCount(struct communicator *communicator, int *size) { return *size = communicator->size, 0; }

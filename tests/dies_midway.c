/* Preloaded into `record`, kills it after the DIE_AFTER'th of its calls that reach another process. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

static long call_and_count(const char *name, long a, long b, long c, long d) {
  static int calls;
  long result = ((long (*)(long, long, long, long))dlsym(RTLD_NEXT, name))(a, b, c, d);
  if (++calls == atoi(getenv("DIE_AFTER"))) kill(getpid(), SIGKILL);
  return result;
}

long ptrace(long request, long pid, long address, long data) { return call_and_count("ptrace", request, pid, address, data); }
ssize_t pwrite64(int fd, const void *bytes, size_t size, off64_t at) { return call_and_count("pwrite64", fd, (long)bytes, size, at); }

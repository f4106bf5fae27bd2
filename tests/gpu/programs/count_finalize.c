/* Preloaded, this adds a byte to the file `finalized-PID` whenever cuptiFinalize succeeds.
 * Build it with -O2: the loader looks at who calls it, so the calls passed on must be jumps. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static int (*real_finalize)(void);

static int finalize(void) {
  char name[32];
  snprintf(name, sizeof name, "finalized-%d", getpid());
  int status = real_finalize(), log = open(name, O_WRONLY | O_APPEND | O_CREAT, 0600);
  if (write(log, "x", status == 0) < 0) _exit(4);
  return close(log), status;
}

/* gpufetto looks its functions up in libcupti itself, so only this can come between them. */
void *dlsym(void *library, const char *name) {
  void *(*real_dlsym)(void *, const char *) = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.34");
  if (strcmp(name, "cuptiFinalize")) return real_dlsym(library, name);
  return real_finalize = real_dlsym(library, name), finalize;
}

/* PyTorch loads its own libcupti by path, even if another copy has been preloaded. */
void *dlopen(const char *path, int flags) {
  void *(*real_dlopen)(const char *, int) = dlvsym(RTLD_NEXT, "dlopen", "GLIBC_2.34");
  void *loaded = path && strstr(path, "/libcupti.so") ? real_dlopen(basename(path), flags | RTLD_NOLOAD) : NULL;
  return loaded ? loaded : real_dlopen(path, flags);
}

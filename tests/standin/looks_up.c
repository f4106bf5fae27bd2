/* A program, and with LIBRARY the library that it opens. They use what `dlsym` and `__cxa_atexit`
 * do differently for each caller. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#ifdef LIBRARY
/* Not the Level Zero loader's. */
int zeInit(void) { return 42; }
static void say_unloaded(void) { puts("unloaded"); }

void report(void *self) {
  /* Only this library's own scope has `report`, and only the C library comes after it. */
  int has_default = dlsym(RTLD_DEFAULT, "report") != NULL;
  int has_next = dlsym(RTLD_NEXT, "report") == NULL && dlsym(RTLD_NEXT, "puts") != NULL;
  int has_error = dlsym(self, "zeInitDrivers") == NULL && dlerror() != NULL;
  int (*own)(void) = dlsym(self, "zeInit");
  printf("default %d, next %d, missing %d, own zeInit %d\n", has_default, has_next, has_error, own());
  atexit(say_unloaded);
}
#else
int main(int, char **arguments) {
  void *library = dlopen(arguments[1], RTLD_NOW | RTLD_LOCAL);
  ((void (*)(void *))dlsym(library, "report"))(library);
  dlclose(library);
  puts("closed");
}
#endif

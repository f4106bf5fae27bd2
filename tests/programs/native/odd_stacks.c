/* Launches from stacks that are hard to walk. The first argument names the case. */
#define _GNU_SOURCE
#include <alloca.h>
#include <assert.h>
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#define SEPARATE __attribute__((noipa))

enum { STACK_BYTES = 1 << 20 };

int cudaLaunchKernel(const char *name, uint64_t nanos);

static SEPARATE void launch(void) { assert(!cudaLaunchKernel("k", 1000)); }

static SEPARATE void recurse(int depth) {
  depth ? recurse(depth - 1) : launch();
  asm("");
}

/* GCC finds the caller of such a function through a pointer that it saves on the stack. */
static SEPARATE void aligned(int size) {
  _Alignas(128) char fixed[128];
  char *varying = alloca(size);
  launch();
  asm("" ::"r"(fixed), "r"(varying) : "memory");
}

/* All of these launch at the same stack pointer, and there are more of them than a thread keeps shortcuts for. */
#define TWINS(DO) DO(0) DO(1) DO(2) DO(3) DO(4) DO(5) DO(6) DO(7) DO(8) DO(9) DO(10) DO(11)
#define DEFINE(number) static SEPARATE void twin_##number(void) { launch(); asm(""); }
#define CALL(number) twin_##number();
TWINS(DEFINE)

static SEPARATE void run_twins(int rounds) {
  while (rounds--) { TWINS(CALL) aligned(rounds % 3 * 1000); }
  asm("");
}

static SEPARATE void *on_thread(void *nothing) { return launch(), nothing; }
static SEPARATE void on_signal(int number) { launch(), assert(number); }

static void run_thread(const char *name) {
  pthread_t thread;
  pthread_setname_np(pthread_self(), name);
  pthread_create(&thread, NULL, on_thread, NULL), pthread_join(thread, NULL);
}

/* Reading past the end of this stack faults. */
static stack_t guarded_stack(void) {
  char *start = mmap(NULL, 2 * STACK_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  mprotect(start, STACK_BYTES, PROT_READ | PROT_WRITE);
  return (stack_t){.ss_sp = start, .ss_size = STACK_BYTES};
}

static void run_coroutine(void) {
  ucontext_t caller, coroutine;
  getcontext(&coroutine);
  coroutine.uc_stack = guarded_stack(), coroutine.uc_link = &caller;
  makecontext(&coroutine, launch, 0);
  swapcontext(&caller, &coroutine);
}

static void run_handler(int flags) {
  stack_t stack = guarded_stack();
  sigaltstack(&stack, NULL);
  sigaction(SIGUSR1, &(struct sigaction){.sa_handler = on_signal, .sa_flags = flags}, NULL);
  raise(SIGUSR1);
}

#ifdef __x86_64__
/* Both of these call their argument. The first has unwind rules that lead far outside the stack. */
void with_wrong_rules(void (*)(void));
asm(".text\n.type with_wrong_rules, @function\nwith_wrong_rules: .cfi_startproc\n"
    "push %rbp\nmov $64, %ebp\n.cfi_def_cfa %rbp, 16\ncall *%rdi\npop %rbp\nret\n"
    ".cfi_endproc\n.size with_wrong_rules, . - with_wrong_rules");

static void from_generated_code(void (*function)(void)) {
  void *code = mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  memcpy(code, "\x55\xff\xd7\x5d\xc3", 5);
  ((void (*)(void (*)(void)))code)(function);
}
#endif

/* Prints where each library's function was. */
static SEPARATE void run_plugins(char **paths) {
  for (; *paths; paths++) {
    void *library = dlopen(*paths, RTLD_NOW);
    void (*run)(void) = dlsym(library, "run");
    printf("%p\n", run), run();
    dlclose(library);
  }
}

int main(int, char **arguments) {
  const char *name = arguments[1];
  launch();
  if (!strcmp(name, "deep")) recurse(5000);
  if (!strcmp(name, "aligned")) aligned(100);
  if (!strcmp(name, "twins")) run_twins(6);
  if (!strcmp(name, "thread")) run_thread("worker");
  if (!strcmp(name, "autograd")) run_thread("pt_autograd_0");
  if (!strcmp(name, "coroutine")) run_coroutine();
  if (!strcmp(name, "handler")) run_handler(0);
  if (!strcmp(name, "alternate")) run_handler(SA_ONSTACK);
  if (!strcmp(name, "plugins")) run_plugins(arguments + 2);
#ifdef __x86_64__
  if (!strcmp(name, "wrong")) with_wrong_rules(launch);
  if (!strcmp(name, "generated")) from_generated_code(launch);
#endif
  return 0;
}

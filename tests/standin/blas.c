/* A stand-in for cuBLAS under a CPU build of PyTorch: each product of doubles launches one kernel,
 * from inside its operator, and is then worked out by the real BLAS. */
#include <dlfcn.h>

#include "sim.h"

void sim_call(struct call *call);

/* The program sets this to a launch. */
struct call *sim_product;

typedef void Product(void *, void *, void *, void *, void *, void *, void *, void *, void *, void *, void *, void *, void *);

void dgemm_(void *a, void *b, void *c, void *d, void *e, void *f, void *g, void *h, void *i, void *j, void *k, void *l, void *m) {
  if (sim_product) sim_call(sim_product);
  ((Product *)dlsym(dlopen("libblas.so.3", RTLD_LAZY | RTLD_NOLOAD), "dgemm_"))(a, b, c, d, e, f, g, h, i, j, k, l, m);
}

/* A library whose constructor calls the function at the address in SIM_CONSTRUCTOR. */
#include <stdlib.h>

__attribute__((constructor)) static void construct(void) { ((void (*)(void))atol(getenv("SIM_CONSTRUCTOR")))(); }

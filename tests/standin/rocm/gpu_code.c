/* A library with kernels in it, such as rocBLAS. The compiler gives each one this constructor. */
void __hipRegisterFatBinary(void);

__attribute__((constructor)) static void register_kernels(void) { __hipRegisterFatBinary(); }

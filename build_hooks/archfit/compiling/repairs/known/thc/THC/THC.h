#include <THC/THCGeneral.h>
#if __has_include(<THC/THCBlas.h>)  // The repair thc-blas has it.
#include <THC/THCBlas.h>
#endif

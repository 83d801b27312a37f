#include <THC/THCGeneral.h>
#if __has_include(<THC/THCBlas.h>)  // from the thc-blas repair
#include <THC/THCBlas.h>
#endif

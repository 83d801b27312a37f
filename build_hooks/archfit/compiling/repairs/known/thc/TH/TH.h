#include <TH/THGeneral.h>
#if __has_include(<TH/THBlas.h>)  // The repair thc-blas has it.
#include <TH/THBlas.h>
#endif

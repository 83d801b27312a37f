#include <TH/THGeneral.h>
#if __has_include(<TH/THBlas.h>)  // from the thc-blas repair
#include <TH/THBlas.h>
#endif

// Many include it and use nothing of it. A use of THCTensor gets an explanation.
#include <THC/THCGeneral.h>

// The real one finds its neighbour without the include path.
#include_next <cuda_runtime.h>
#include <cuda_runtime_api.h>

// The real cuda_runtime.h includes cuda_runtime_api.h from its own folder, bypassing this repair's.
#include_next <cuda_runtime.h>
#include <cuda_runtime_api.h>

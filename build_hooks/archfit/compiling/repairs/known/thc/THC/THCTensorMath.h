// Many sources include this header but use nothing from it. For those that use THCTensor,
// th-tensors.toml explains the error.
#include <THC/THCGeneral.h>

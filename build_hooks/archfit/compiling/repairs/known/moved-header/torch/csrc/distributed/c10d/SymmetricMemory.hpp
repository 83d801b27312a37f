#if __has_include_next(<torch/csrc/distributed/c10d/SymmetricMemory.hpp>)
#include_next <torch/csrc/distributed/c10d/SymmetricMemory.hpp>
#else
#include <torch/csrc/distributed/c10d/symm_mem/SymmetricMemory.hpp>
#endif

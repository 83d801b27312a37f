#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

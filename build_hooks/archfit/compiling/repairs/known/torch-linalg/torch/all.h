#include_next <torch/all.h>
#include <torch/linalg.h>

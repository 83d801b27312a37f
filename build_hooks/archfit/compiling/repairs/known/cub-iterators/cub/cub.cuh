#include_next <cub/cub.cuh>
#include <archfit_cub_iterators.cuh>

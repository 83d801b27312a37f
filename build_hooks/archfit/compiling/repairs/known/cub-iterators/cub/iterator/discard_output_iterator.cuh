#include <archfit_cub_iterators.cuh>

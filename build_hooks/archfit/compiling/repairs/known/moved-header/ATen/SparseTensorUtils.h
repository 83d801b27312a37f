#include <ATen/native/SparseTensorUtils.h>

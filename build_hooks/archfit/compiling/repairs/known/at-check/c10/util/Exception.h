#pragma once
#include_next <c10/util/Exception.h>

#ifndef AT_CHECK
#define AT_CHECK TORCH_CHECK
#endif

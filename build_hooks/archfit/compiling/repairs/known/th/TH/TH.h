#pragma once
#include <TH/THBlas.h>
#include <c10/util/Exception.h>

#include <cfloat>
#include <climits>
#include <cmath>
#include <cstdio>
#include <cstring>

namespace archfit_th {
template <typename... Values>
std::string format(const char* pattern, Values... values) {
  char text[2048];
  snprintf(text, sizeof(text), pattern, values..., 0);
  return text;
}
}  // namespace archfit_th

#define THError(...) TORCH_CHECK(false, archfit_th::format(__VA_ARGS__))
#define THAssert(condition) TORCH_INTERNAL_ASSERT(condition)
#ifndef THArgCheck
#define THArgCheck(condition, position, ...) \
  TORCH_CHECK(condition, "invalid argument ", position, ": ", archfit_th::format(__VA_ARGS__))
#endif

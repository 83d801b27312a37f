// Restores TH's error checks, and includes the C headers that the original did.
#pragma once
#include <c10/util/Exception.h>
#include <float.h>
#include <inttypes.h>
#include <limits.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

namespace archfit_th {
inline std::string format(const char* pattern, ...) {
  char text[2048];
  va_list values;
  va_start(values, pattern);
  vsnprintf(text, sizeof(text), pattern, values);
  va_end(values);
  return text;
}

// These are functions because old code uses the checks as expressions.
[[noreturn]] inline void fail(const std::string& text) { TORCH_CHECK(false, text); }

template <typename... Values>
void check_argument(bool holds, int position, const char* pattern, Values... values) {
  if (!holds) fail(c10::str("invalid argument ", position, ": ", format(pattern, values...)));
}
}  // namespace archfit_th

#define THError(...) archfit_th::fail(archfit_th::format(__VA_ARGS__))
#define THArgCheck(...) archfit_th::check_argument(__VA_ARGS__)
#define THAssert(condition) ((condition) ? void() : THError("assert(%s) failed", #condition))

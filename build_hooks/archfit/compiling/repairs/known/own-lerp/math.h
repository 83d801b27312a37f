// The C++ library's <math.h> says `using std::lerp`. Here that line names fabs once more instead.
#pragma once
extern "C++" {
#include <cmath>
}
#pragma push_macro("lerp")
#undef lerp
#define lerp fabs
#include_next <math.h>
#pragma pop_macro("lerp")

// The C++ library's <math.h> has `using std::lerp`, which clashes with a package's own lerp. The
// macro turns that line into a harmless second `using std::fabs`.
#pragma once
extern "C++" {
#include <cmath>
}
#pragma push_macro("lerp")
#undef lerp
#define lerp fabs
#include_next <math.h>
#pragma pop_macro("lerp")

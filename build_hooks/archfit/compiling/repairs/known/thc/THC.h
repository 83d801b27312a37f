#include <THC/THC.h>

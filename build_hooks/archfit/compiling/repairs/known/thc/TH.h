#include <TH/TH.h>

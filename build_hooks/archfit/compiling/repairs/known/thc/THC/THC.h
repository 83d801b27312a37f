#pragma once
#include <THC/THCBlas.h>
#include <THC/THCGeneral.h>

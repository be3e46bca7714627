// The kernel of the examples in the Rust API's documentation.
#include "prelude.h"

extern "C" __global__ void scale(float *numbers, float factor) { numbers[threadIdx.x] *= factor; }

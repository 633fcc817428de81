// The simulator's stand-in for the driver's header.
#pragma once

enum CUresult { CUDA_SUCCESS };

CUresult cuDevicePrimaryCtxGetState(int ordinal, unsigned* flags, int* active);

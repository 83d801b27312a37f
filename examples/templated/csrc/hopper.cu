// WGMMA instructions assemble for 9.0a alone, so this file must be compiled for nothing else.

__global__ void fence_tensor_cores() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

bool wgmma_works() {
  fence_tensor_cores<<<1, 128>>>();
  return cudaGetLastError() == cudaSuccess && cudaDeviceSynchronize() == cudaSuccess;
}

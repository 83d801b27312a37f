// WGMMA instructions assemble only for 9.0a, so this file must be compiled for no other target.

__global__ void fence_tensor_cores() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

bool wgmma_works() {
  fence_tensor_cores<<<1, 128>>>();
  return cudaGetLastError() == cudaSuccess && cudaDeviceSynchronize() == cudaSuccess;
}

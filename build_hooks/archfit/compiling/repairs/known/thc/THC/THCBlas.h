// THC's matrix products. They are cuBLAS's, in column-major order, on the current stream.
#pragma once
#include <THC/THCGeneral.h>

namespace archfit_thc {
inline cublasOperation_t operation(char letter) {
  TORCH_CHECK(letter == 'n' || letter == 't' || letter == 'c', "trans must be one of: t, n, c");
  return letter == 'n' ? CUBLAS_OP_N : letter == 't' ? CUBLAS_OP_T : CUBLAS_OP_C;
}

inline int size(int64_t value) {
  TORCH_CHECK(value <= INT_MAX, "cuBLAS takes sizes up to ", INT_MAX);
  return static_cast<int>(value);
}

// THC accepted any stride for a matrix of one column, which cuBLAS would refuse.
inline int stride(char letter, int64_t rows, int64_t columns, int64_t given) {
  if (letter != 'n') std::swap(rows, columns);
  return size(columns <= 1 ? std::max<int64_t>(rows, 1) : given);
}
}  // namespace archfit_thc

#define ARCHFIT_THC_BLAS(LETTER, T)                                                                \
  inline void THCudaBlas_##LETTER##gemm(THCState*, char ta, char tb, int64_t m, int64_t n,         \
                                        int64_t k, T alpha, const T* a, int64_t lda, const T* b,   \
                                        int64_t ldb, T beta, T* c, int64_t ldc) {                  \
    using namespace archfit_thc;                                                                   \
    THCublasCheck(cublas##LETTER##gemm(at::cuda::getCurrentCUDABlasHandle(), operation(ta),        \
                                       operation(tb), size(m), size(n), size(k), &alpha, a,        \
                                       stride(ta, m, k, lda), b, stride(tb, k, n, ldb), &beta, c,  \
                                       stride('n', m, n, ldc)));                                   \
  }                                                                                                \
  inline void THCudaBlas_##LETTER##gemmBatched(                                                    \
      THCState*, char ta, char tb, int64_t m, int64_t n, int64_t k, T alpha, const T* a[],         \
      int64_t lda, const T* b[], int64_t ldb, T beta, T* c[], int64_t ldc, int64_t batches) {      \
    using namespace archfit_thc;                                                                   \
    THCublasCheck(cublas##LETTER##gemmBatched(at::cuda::getCurrentCUDABlasHandle(), operation(ta), \
                                              operation(tb), size(m), size(n), size(k), &alpha, a, \
                                              stride(ta, m, k, lda), b, stride(tb, k, n, ldb),     \
                                              &beta, c, stride('n', m, n, ldc), size(batches)));   \
  }                                                                                                \
  inline void THCudaBlas_##LETTER##gemv(THCState*, char ta, int64_t m, int64_t n, T alpha,         \
                                        const T* a, int64_t lda, const T* x, int64_t incx, T beta, \
                                        T* y, int64_t incy) {                                      \
    using namespace archfit_thc;                                                                   \
    THCublasCheck(cublas##LETTER##gemv(at::cuda::getCurrentCUDABlasHandle(), operation(ta),        \
                                       size(m), size(n), &alpha, a, stride('n', m, n, lda), x,     \
                                       size(incx), &beta, y, size(incy)));                         \
  }
ARCHFIT_THC_BLAS(S, float)
ARCHFIT_THC_BLAS(D, double)
#undef ARCHFIT_THC_BLAS

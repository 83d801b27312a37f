// Restores THC's matrix products, which call cuBLAS (column-major) on the current stream.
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

template <typename T, typename Routine>
void gemv(Routine routine, char ta, int64_t m, int64_t n, T alpha, const T* a, int64_t lda,
          const T* x, int64_t incx, T beta, T* y, int64_t incy) {
  THCublasCheck(routine(at::cuda::getCurrentCUDABlasHandle(), operation(ta), size(m), size(n),
                        &alpha, a, stride('n', m, n, lda), x, size(incx), &beta, y, size(incy)));
}

// A batched product has arrays of pointers for its matrices, and their number comes last.
template <typename T, typename Routine, typename A, typename B, typename C, typename... Count>
void gemm(Routine routine, char ta, char tb, int64_t m, int64_t n, int64_t k, T alpha, A a,
          int64_t lda, B b, int64_t ldb, T beta, C c, int64_t ldc, Count... batches) {
  THCublasCheck(routine(at::cuda::getCurrentCUDABlasHandle(), operation(ta), operation(tb), size(m),
                        size(n), size(k), &alpha, a, stride(ta, m, k, lda), b,
                        stride(tb, k, n, ldb), &beta, c, stride('n', m, n, ldc), size(batches)...));
}

template <typename T, typename Routine>
void strided_gemm(Routine routine, char ta, char tb, int64_t m, int64_t n, int64_t k, T alpha,
                  const T* a, int64_t lda, int64_t step_a, const T* b, int64_t ldb, int64_t step_b,
                  T beta, T* c, int64_t ldc, int64_t step_c, int64_t batches) {
  THCublasCheck(routine(at::cuda::getCurrentCUDABlasHandle(), operation(ta), operation(tb), size(m),
                        size(n), size(k), &alpha, a, stride(ta, m, k, lda), step_a, b,
                        stride(tb, k, n, ldb), step_b, &beta, c, stride('n', m, n, ldc), step_c,
                        size(batches)));
}
}  // namespace archfit_thc

// These macros ignore `state`, for the reason given in THCGeneral.h.
#define THCudaBlas_Sgemv(state, ...) archfit_thc::gemv<float>(cublasSgemv, __VA_ARGS__)
#define THCudaBlas_Dgemv(state, ...) archfit_thc::gemv<double>(cublasDgemv, __VA_ARGS__)
#define THCudaBlas_Sgemm(state, ...) archfit_thc::gemm<float>(cublasSgemm, __VA_ARGS__)
#define THCudaBlas_Dgemm(state, ...) archfit_thc::gemm<double>(cublasDgemm, __VA_ARGS__)
#define THCudaBlas_SgemmBatched(state, ...) \
  archfit_thc::gemm<float>(cublasSgemmBatched, __VA_ARGS__)
#define THCudaBlas_DgemmBatched(state, ...) \
  archfit_thc::gemm<double>(cublasDgemmBatched, __VA_ARGS__)
#define THCudaBlas_SgemmStridedBatched(state, ...) \
  archfit_thc::strided_gemm<float>(cublasSgemmStridedBatched, __VA_ARGS__)
#define THCudaBlas_DgemmStridedBatched(state, ...) \
  archfit_thc::strided_gemm<double>(cublasDgemmStridedBatched, __VA_ARGS__)

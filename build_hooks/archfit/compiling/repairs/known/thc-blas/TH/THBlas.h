// Restores TH's matrix products on the CPU. Matrices are column-major, as in BLAS.
#pragma once
#include <ATen/ops/addmm.h>
#include <ATen/ops/from_blob.h>

namespace archfit_th {
template <typename T>
at::Tensor matrix(const T* data, char letter, int64_t rows, int64_t columns, int64_t stride) {
  const auto type = c10::CppTypeToScalarType<T>::value;
  const bool is_transposed = letter == 't' || letter == 'T';
  return at::from_blob(const_cast<T*>(data), {rows, columns},
                       {is_transposed ? stride : 1, is_transposed ? 1 : stride}, type);
}

template <typename T>
void gemm(char ta, char tb, int64_t m, int64_t n, int64_t k, T alpha, const T* a, int64_t lda,
          const T* b, int64_t ldb, T beta, T* c, int64_t ldc) {
  at::Tensor result = matrix(c, 'n', m, n, ldc);
  at::addmm_out(result, result, matrix(a, ta, m, k, lda), matrix(b, tb, k, n, ldb), beta, alpha);
}

template <typename T>
void gemv(char ta, int64_t m, int64_t n, T alpha, const T* a, int64_t lda, const T* x, int64_t incx,
          T beta, T* y, int64_t incy) {
  if (ta == 't' || ta == 'T') std::swap(m, n);
  at::Tensor result = matrix(y, 't', m, 1, incy);
  at::addmm_out(result, result, matrix(a, ta, m, n, lda), matrix(x, 't', n, 1, incx), beta, alpha);
}
}  // namespace archfit_th

#define THFloatBlas_gemm archfit_th::gemm<float>
#define THFloatBlas_gemv archfit_th::gemv<float>
#define THDoubleBlas_gemm archfit_th::gemm<double>
#define THDoubleBlas_gemv archfit_th::gemv<double>

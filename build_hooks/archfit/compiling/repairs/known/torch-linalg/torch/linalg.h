// Restores torch::linalg, whose functions only forwarded to the at::linalg_* operators.
#pragma once
#include <ATen/ATen.h>

namespace torch::linalg {
inline constexpr auto& det = at::linalg_det;
inline constexpr auto& eig = at::linalg_eig;
inline constexpr auto& eigh = at::linalg_eigh;
inline constexpr auto& eigvals = at::linalg_eigvals;
inline constexpr auto& eigvalsh = at::linalg_eigvalsh;
inline constexpr auto& inv = at::linalg_inv;
inline constexpr auto& lstsq = at::linalg_lstsq;
inline constexpr auto& matrix_exp = at::linalg_matrix_exp;
inline constexpr auto& matrix_power = at::linalg_matrix_power;
inline constexpr auto& multi_dot = at::linalg_multi_dot;
inline constexpr auto& slogdet = at::linalg_slogdet;
inline constexpr auto& solve_triangular = at::linalg_solve_triangular;
inline constexpr auto& svd = at::linalg_svd;
inline constexpr auto& svdvals = at::linalg_svdvals;
inline constexpr auto& vector_norm = at::linalg_vector_norm;

inline at::Tensor cholesky(const at::Tensor& input) { return at::linalg_cholesky(input); }

inline at::Tensor solve(const at::Tensor& input, const at::Tensor& other, bool left = true) {
  return at::linalg_solve(input, other, left);
}

inline at::Tensor pinv(const at::Tensor& input, double rcond = 1e-15, bool hermitian = false) {
  return at::linalg_pinv(input, rcond, hermitian);
}

inline auto qr(const at::Tensor& input, std::string_view mode = "reduced") {
  return at::linalg_qr(input, mode);
}

template <typename Order>
at::Tensor norm(const at::Tensor& input, const Order& order, at::OptionalIntArrayRef dimensions,
                bool keeps_dimensions, std::optional<at::ScalarType> type) {
  return at::linalg_norm(input, order, dimensions, keeps_dimensions, type);
}
}  // namespace torch::linalg

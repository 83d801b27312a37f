// Lets convolutions that read the same activation share one saved int8 copy of it.
//
// Each still quantizes the activation for its own forward pass. A tensor's version counter misses
// writes through `.data`, so it is trusted only for saved tensors, as autograd itself trusts it.
#pragma once

#include <ATen/core/Tensor.h>

#include <deque>

namespace archfit_ops {

// Returns the int8 copy of `x` and its scale that another layer has saved, or else `q` and `scale`.
inline std::tuple<at::Tensor, at::Tensor> share_saved_copy(const at::Tensor& x, const at::Tensor& q,
                                                           const at::Tensor& scale) {
  using Weak = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  struct Copy {
    Weak source, q, scale;
    int64_t version;
  };
  constexpr size_t kMaxCopies = 16;  // layers that share an input are rarely further apart
  thread_local std::deque<Copy> recent;

  // A leaf may be overwritten from outside torch, and may outlive a training step.
  if (x.is_leaf()) return {q, scale};
  for (const Copy& copy : recent) {
    if (copy.source._unsafe_get_target() != x.unsafeGetTensorImpl()) continue;
    const auto kept_q = copy.q.lock(), kept_scale = copy.scale.lock();
    if (copy.version == x._version() && kept_q.defined() && kept_scale.defined()) {
      return {at::Tensor(kept_q), at::Tensor(kept_scale)};
    }
  }
  if (recent.size() == kMaxCopies) recent.pop_back();
  recent.push_front({Weak(x.getIntrusivePtr()), Weak(q.getIntrusivePtr()),
                     Weak(scale.getIntrusivePtr()), x._version()});
  return {q, scale};
}

}  // namespace archfit_ops

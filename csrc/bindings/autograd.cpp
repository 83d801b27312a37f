// Autograd functions for converted Conv2d, BatchNorm and ReLU layers in eager mode. They are in C++
// because Python takes longer to issue their kernels than the GPU takes to run them. They only call
// other operators, so they work on any device.
#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "bindings/saved_copies.h"

namespace archfit_ops {
namespace {

using at::IntArrayRef;
using at::ScalarType;
using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::Function;
using torch::autograd::variable_list;
using MaybeTensor = std::optional<Tensor>;
using TensorTriple = std::tuple<Tensor, Tensor, Tensor>;

template <class Signature>
auto find_operator(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Signature>();
}

MaybeTensor if_defined(const Tensor& tensor) {
  return tensor.defined() ? MaybeTensor(tensor) : std::nullopt;
}

Tensor if_wanted(const Tensor& gradient, bool wanted) { return wanted ? gradient : Tensor(); }

bool is_channels_last(const Tensor& x) {
  return !x.is_contiguous() && x.is_contiguous(at::MemoryFormat::ChannelsLast);
}

void refuse_second_derivative() {
  TORCH_CHECK(!at::GradMode::is_enabled(),
              "int8 layers have no second derivative (create_graph=True); "
              "leave them in float with skip=...");
}

struct Conv2d : Function<Conv2d> {
  // These arguments are wrapped in a struct so that autograd does not treat the tensors as inputs.
  struct Settings {
    const MaybeTensor &q, &scale;
    IntArrayRef stride, padding, dilation;
    ScalarType dtype;
  };

  static TensorTriple convolve(const Tensor& x, const Tensor& weight, const MaybeTensor& bias,
                               const Settings& settings) {
    static const auto run = find_operator<TensorTriple(
        const Tensor&, const MaybeTensor&, const Tensor&, const MaybeTensor&, const MaybeTensor&,
        IntArrayRef, IntArrayRef, IntArrayRef, ScalarType)>("archfit_ops::quantize_conv2d");
    return run.call(settings.q ? *settings.q : x, settings.scale, weight, std::nullopt, bias,
                    settings.stride, settings.padding, settings.dilation, settings.dtype);
  }

  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& weight,
                        const MaybeTensor& bias, const Settings& settings) {
    auto [y, q, scale] = convolve(x, weight, bias, settings);
    if (settings.q) q = *settings.q, scale = *settings.scale;
    if (weight.requires_grad()) {
      std::tie(q, scale) = share_saved_copy(x, q, scale);
      context->save_for_backward({weight, q, scale});
    } else {
      context->save_for_backward({weight});
      context->saved_data["shape"] = x.sizes();
    }
    context->saved_data["stride"] = settings.stride;
    context->saved_data["padding"] = settings.padding;
    context->saved_data["dilation"] = settings.dilation;
    context->saved_data["has_bias"] = bias.has_value();
    return y;
  }

  static variable_list backward(AutogradContext* context, variable_list grads) {
    static const auto dequantize = find_operator<Tensor(const Tensor&, const Tensor&, ScalarType)>(
        "archfit_ops::dequantize_samples");
    static const auto gradients_op =
        find_operator<TensorTriple(const Tensor&, const Tensor&, const Tensor&, IntArrayRef,
                                   IntArrayRef, IntArrayRef, std::array<bool, 3>)>(
            "archfit_ops::conv2d_backward");
    refuse_second_derivative();
    const auto sizes = [&](const char* name) { return context->saved_data[name].toIntVector(); };
    const variable_list saved = context->get_saved_variables();
    const Tensor& grad = grads[0];
    const std::array wanted{
        context->needs_input_grad(0), context->needs_input_grad(1),
        context->saved_data["has_bias"].toBool() && context->needs_input_grad(2)};
    // Only the weight's gradient reads the input's values.
    const Tensor x = saved.size() > 1 ? dequantize.call(saved[1], saved[2], grad.scalar_type())
                                      : at::empty(sizes("shape"), grad.options(),
                                                  at::MemoryFormat::ChannelsLast);
    const auto [grad_x, grad_weight, grad_bias] =
        gradients_op.call(grad, x, saved[0].to(grad.scalar_type()), sizes("stride"),
                          sizes("padding"), sizes("dilation"), wanted);
    return {if_wanted(grad_x, wanted[0]), if_wanted(grad_weight, wanted[1]),
            if_wanted(grad_bias, wanted[2]), Tensor()};
  }
};

struct BatchNorm : Function<BatchNorm> {
  struct Settings {
    const MaybeTensor &running_mean, &running_var;
    double momentum, eps;
    bool relu, quantize;
    Tensor &q, &scale;  // output parameters, which have no gradient
  };

  static Tensor forward(AutogradContext* context, const Tensor& x, const MaybeTensor& weight,
                        const MaybeTensor& bias, const Settings& settings) {
    static const auto normalize =
        find_operator<std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor>(
            const Tensor&, const MaybeTensor&, const MaybeTensor&, const MaybeTensor&,
            const MaybeTensor&, double, double, bool, bool)>("archfit_ops::batch_norm");
    const auto [y, normalized, terms, mask, q, scale] =
        normalize.call(x, weight, bias, settings.running_mean, settings.running_var,
                       settings.momentum, settings.eps, settings.relu, settings.quantize);
    settings.q = q, settings.scale = scale;
    context->save_for_backward({normalized, terms, if_wanted(mask, settings.relu)});
    if (weight) context->saved_data["dtype"] = weight->scalar_type();
    return y;
  }

  static variable_list backward(AutogradContext* context, variable_list grads) {
    static const auto gradients_op =
        find_operator<TensorTriple(const Tensor&, const Tensor&, const Tensor&, const MaybeTensor&,
                                   ScalarType, bool)>("archfit_ops::batch_norm_gradients");
    refuse_second_derivative();
    const variable_list saved = context->get_saved_variables();
    const bool is_affine = context->saved_data.count("dtype"),
               wanted = context->needs_input_grad(0);
    const ScalarType dtype = is_affine ? context->saved_data["dtype"].toScalarType() : at::kFloat;
    const auto [grad_x, grad_weight, grad_bias] =
        gradients_op.call(grads[0], saved[0], saved[1], if_defined(saved[2]), dtype, wanted);
    return {if_wanted(grad_x, wanted), if_wanted(grad_weight, is_affine),
            if_wanted(grad_bias, is_affine), Tensor()};
  }
};

// In-place ReLU that saves a bit mask. The tensor must be contiguous or channels-last.
struct ReluInPlace : Function<ReluInPlace> {
  static Tensor forward(AutogradContext* context, const Tensor& x) {
    static const auto relu_in_place =
        find_operator<Tensor(const Tensor&)>("archfit_ops::relu_in_place");
    const bool channels_last = is_channels_last(x);
    context->save_for_backward({relu_in_place.call(channels_last ? x.permute({0, 2, 3, 1}) : x)});
    context->saved_data["channels_last"] = channels_last;
    return x.variable_data();
  }

  static variable_list backward(AutogradContext* context, variable_list grads) {
    static const auto relu_backward =
        find_operator<Tensor(const Tensor&, const Tensor&)>("archfit_ops::relu_backward");
    refuse_second_derivative();
    const Tensor mask = context->get_saved_variables()[0];
    if (!context->saved_data["channels_last"].toBool()) return {relu_backward.call(grads[0], mask)};
    return {relu_backward.call(grads[0].permute({0, 2, 3, 1}), mask).permute({0, 3, 1, 2})};
  }
};

Tensor conv2d_layer(const Tensor& x, const MaybeTensor& q, const MaybeTensor& scale,
                    const Tensor& weight, const MaybeTensor& bias, IntArrayRef stride,
                    IntArrayRef padding, IntArrayRef dilation, ScalarType dtype) {
  TORCH_CHECK_VALUE(q.has_value() == scale.has_value(), "q and scale come together");
  const Conv2d::Settings settings{q, scale, stride, padding, dilation, dtype};
  const bool needs_gradient =
      at::GradMode::is_enabled() &&
      (x.requires_grad() || weight.requires_grad() || (bias && bias->requires_grad()));
  const Tensor y = needs_gradient ? Conv2d::apply(x, weight, bias, settings)
                                  : std::get<0>(Conv2d::convolve(x, weight, bias, settings));
  // Return the layout that torch's convolution would, since a later `.view` may rely on it.
  return is_channels_last(x) || is_channels_last(weight) ? y : y.contiguous();
}

TensorTriple batch_norm_layer(const Tensor& x, const MaybeTensor& weight, const MaybeTensor& bias,
                              const MaybeTensor& running_mean, const MaybeTensor& running_var,
                              double momentum, double eps, bool relu, bool quantize) {
  Tensor q, scale;
  const Tensor y = BatchNorm::apply(
      x, weight, bias,
      BatchNorm::Settings{running_mean, running_var, momentum, eps, relu, quantize, q, scale});
  return {y, q, scale};
}

// Applies ReLU in place, and rebases x's history as mark_dirty would; compiled autograd does not
// support mark_dirty in C++. `x` must be neither a leaf nor a view.
void relu_layer(const Tensor& x) {
  namespace impl = torch::autograd::impl;
  const Tensor y = ReluInPlace::apply(x);
  impl::bump_version(x);
  impl::rebase_history(x, impl::gradient_edge(y));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(archfit_ops, m) {
  m.def(
      "_conv2d_layer(Tensor x, Tensor? q, Tensor? scale, Tensor weight, Tensor? bias, "
      "int[2] stride, int[2] padding, int[2] dilation, ScalarType dtype) -> Tensor",
      conv2d_layer);
  m.def(
      "_batch_norm_layer(Tensor x, Tensor? weight, Tensor? bias, Tensor(a!)? running_mean, "
      "Tensor(b!)? running_var, float momentum, float eps, bool relu, bool quantize) "
      "-> (Tensor, Tensor, Tensor)",
      batch_norm_layer);
  m.def("_relu_layer(Tensor(a!) x) -> ()", relu_layer);
}

}  // namespace archfit_ops

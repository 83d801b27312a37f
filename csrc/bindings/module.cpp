// The Python module _C, which reports the kernels that were built and the one that a shape gets. It
// uses no tensors, so it compiles without torch.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>
#include <set>
#include <string>

#include "bindings/dispatch.h"

namespace py = pybind11;

namespace archfit_ops {
namespace {

template <class Dispatch>
std::set<std::string> kernels_for(const Dispatch& dispatch, int capability) {
  std::set<std::string> kernels;
  for (const auto& table : dispatch.tables()) {
    if (table.capability != capability) continue;
    for (const auto& row : table.rows) kernels.insert(row.params);
  }
  return kernels;
}

py::dict built_kernels() {
  using namespace py::literals;
  const auto shape = [](const int* mnk) { return py::make_tuple(mnk[0], mnk[1], mnk[2]); };
  py::dict by_capability;
  for (const Family& family : built_families()) {
    by_capability[py::int_(family.capability)] =
        py::dict("family"_a = family.name, "instruction"_a = shape(family.instruction),
                 "tile"_a = shape(family.tile),
                 "quantize"_a = kernels_for(quantize_kernels(), family.capability),
                 "linear"_a = kernels_for(linear_kernels(), family.capability),
                 "finished_linear"_a = kernels_for(finished_linear_kernels(), family.capability),
                 "grouped_linear"_a = kernels_for(grouped_linear_kernels(), family.capability),
                 "conv"_a = kernels_for(conv_kernels(), family.capability),
                 "static_linear"_a = kernels_for(static_linear_kernels(), family.capability),
                 "static_conv"_a = kernels_for(static_conv_kernels(), family.capability));
  }
  return by_capability;
}

template <class Dispatch>
void define_lookup(py::module_& module, const char* name, const Dispatch& dispatch) {
  module.def(name, [&dispatch](const typename Dispatch::Shape& shape, int capability) {
    const auto* row = dispatch.find(shape, capability);
    return row ? std::optional<std::string>(row->params) : std::nullopt;
  });
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  module.def("built_kernels", built_kernels);
  define_lookup(module, "quantize_kernel", quantize_kernels());
  define_lookup(module, "linear_kernel", linear_kernels());
  define_lookup(module, "finished_linear_kernel", finished_linear_kernels());
  define_lookup(module, "grouped_linear_kernel", grouped_linear_kernels());
  define_lookup(module, "conv_kernel", conv_kernels());
  define_lookup(module, "static_linear_kernel", static_linear_kernels());
  define_lookup(module, "static_conv_kernel", static_conv_kernels());
}

}  // namespace archfit_ops

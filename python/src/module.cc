// reckv._native: the C++ API with plain arguments. The modules in python/reckv give it its face.
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>

#include "python/src/calls.h"
#include "reckv/options.h"

namespace reckv::python {
namespace {

void BindOptions(nb::module_& module) {
  nb::class_<Options>(module, "Options")
      .def(nb::init<>())
      .def(nb::init<const Options&>())
      .def("set", [](Options& options, std::string_view name,
                     const nb::bytes& text) { Check(options.Set(name, View(text))); })
      .def("read_file",
           [](Options& options, const nb::bytes& path) {
             const std::string_view name = View(path);
             for (const Setting& setting : Take(Unlocked([&] { return ReadConfigFile(name); }))) {
               Check(options.Set(setting.name, setting.text));
             }
           })
      .def("values", [](const Options& options) {
        RequireHeadroom();
        nb::dict values;
        for (const OptionInfo& option : DescribeOptions(options)) {
          const auto* const text = std::get_if<std::string>(&option.value);
          values[Text(option.name)] = text ? nb::object(Text(*text)) : nb::cast(option.value);
        }
        return values;
      });
}

}  // namespace
}  // namespace reckv::python

// NOLINTNEXTLINE: the macro's own parameters.
NB_MODULE(_native, module) {
  using namespace reckv::python;  // NOLINT(google-build-using-namespace): the macro is global.
  // A server's daemon threads rightly hold their model and cache to the end.
  nb::set_leak_warnings(false);
  module.attr("version") = RECKV_VERSION;
  RequireHeadroom();  // So that this thread can throw later, even with no memory left.
  QueueLogs();
  BindOptions(module);
  BindCache(module);
  BindStep(module);
  BindModel(module);
  BindEngine(module);
  BindStack(module);
}

// NVIDIA's libraries are loaded at run time, so that one binary also starts where they are absent.
#pragma once

#include <string>
#include <utility>

#include "base/status.h"

namespace reckv::cuda {

// Never unloaded: these libraries start threads and register exit handlers.
class SharedLibrary {
 public:
  // Looks where the dynamic loader does, then where pip puts NVIDIA's libraries, and then in the
  // toolkit's usual folders.
  static Result<SharedLibrary> Open(const std::string& name);

  template <typename Function>
  Status Find(const char* symbol, Function*& function) const {
    RECKV_ASSIGN_OR_RETURN(void* address, Address(symbol));
    function = reinterpret_cast<Function*>(address);
    return {};
  }

 private:
  SharedLibrary(std::string name, void* handle) : name_(std::move(name)), handle_(handle) {}
  Result<void*> Address(const char* symbol) const;

  std::string name_;
  void* handle_;
};

// The cuBLASLt of the CUDA major version that this build was made with.
Result<SharedLibrary> OpenCublasLt();

}  // namespace reckv::cuda

// For a struct of functions, given a list `LIST(X)` that applies X to each name. Both the type and
// the symbol come from the library's own header, so neither can be misspelt.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define RECKV_DECLARE_FUNCTION(name) decltype(&::name) name = nullptr;
#define RECKV_SYMBOL_NAME(name) #name
#define RECKV_FIND_FUNCTION(name) \
  RECKV_RETURN_IF_ERROR(library.Find(RECKV_SYMBOL_NAME(name), functions.name));
// NOLINTEND(bugprone-macro-parentheses)

// Options, under the keys that they have in Python.
#pragma once

#include "data_type.h"

namespace npu::tile_fwk::config {

#define OPENPTO_OPTIONS(Name, group)                                                                                   \
    template <class T>                                                                                                 \
    void Name(const std::string &key, const T &value, OPENPTO_SITE) {                                                  \
        pto_::Call(site, ":set_option", group, key, value);                                                            \
    }
OPENPTO_OPTIONS(SetCodeGenOption, "codegen_options")
OPENPTO_OPTIONS(SetDebugOption, "debug_options")
OPENPTO_OPTIONS(SetHostOption, "host_options")
OPENPTO_OPTIONS(SetOperationOption, "operation_options")
OPENPTO_OPTIONS(SetPassOption, "pass_options")
OPENPTO_OPTIONS(SetRuntimeOption, "runtime_options")
OPENPTO_OPTIONS(SetVerifyOption, "verify_options")
#undef OPENPTO_OPTIONS

inline void SetSemanticLabel(const std::string &label, OPENPTO_SITE) { pto_::Call(site, "set_semantic_label", label); }

// Restores the default options and tile shapes, and forgets the last function.
inline void Reset(OPENPTO_SITE) { pto_::Call(site, ":reset"); }

} // namespace npu::tile_fwk::config

// The C functions that Python calls outside the dispatcher.
#include "cpu/dispatch.h"
#include "cpu/spare_blocks.h"

#define DETOPS_EXPORT extern "C" __attribute__((visibility("default")))

using detops::cpu::Isa;

DETOPS_EXPORT int detops_widest_isa() { return static_cast<int>(detops::cpu::widest_isa()); }

DETOPS_EXPORT int detops_active_isa() { return static_cast<int>(detops::cpu::active_isa()); }

DETOPS_EXPORT void detops_set_isa(int isa) { detops::cpu::set_active_isa(static_cast<Isa>(isa)); }

DETOPS_EXPORT void detops_free_spare_blocks() { detops::cpu::free_spare_blocks(); }
